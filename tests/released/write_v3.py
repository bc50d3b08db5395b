"""Wrote `v3/`. It runs only with commit 9d933b5 first on the path, and never needs to again."""

import json
import os
import tempfile
from contextlib import suppress

import inputs as i
import learn2learn as l2l
import numpy as np
import onnx
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import Naive
from safetensors.torch import save_file
from surface import MODULES, surface
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins import HDFA, HDFALoss, HyperbolicClassifier, Settings
from hdfa_plugins import learn2learn as wrappers
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.cli import main
from hdfa_plugins.data import ClassSplit, FeatureSet, write_features
from hdfa_plugins.experiments.training import Schedule, train
from hdfa_plugins.method.meta_training import meta_train
from hdfa_plugins.tasks.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.tasks.incremental.hdfa import snapshot_of

SMALL = {"meta_steps": 12, "flow_width": 4, "meta_lr": 0.01}
answers, (x, y), q = {}, i.classes(), i.queries()
torch.manual_seed(0)
i.V3.mkdir(exist_ok=True)
os.chdir(i.V3)


def hdfa(*arguments):
    with suppress(SystemExit):
        main([str(argument) for argument in arguments])


def keep(name, module):
    state = {key: t.contiguous().clone() for key, t in module.state_dict().items()}
    save_file(state, f"{name}.safetensors")


def tasks(wrapper, argument):
    data, t = l2l.data.MetaDataset(TensorDataset(*i.classes(total=24))), l2l.data.transforms
    for part in (range(12), range(12, 20)):
        steps = [t.FusedNWaysKShots(data, 3, 6, filter_labels=list(part)), t.LoadData(data)]
        yield wrapper(l2l.data.Taskset(data, steps), argument, episodes=20)


split = ClassSplit([0, 1, 2, 3], [4, 5], [6, 7])
names = tuple(i.NAMES.tolist())
write_features("features.npz", FeatureSet(x, y, names, torch.arange(240) % 3 > 0, split))
hdfa("cil", "features.npz", "--methods", "ncm", "--base", 6, "--steps", 1, "--json", "results.json")

for name, settings, data in [
    ("classifier", Settings(), i.activations),
    ("classifier-table", Settings(), i.table),
    ("classifier-tuned", Settings(**SMALL, pairs=3), i.classes),
    ("classifier-local", Settings(**SMALL, estimator="local"), i.classes),
    ("classifier-paper", Settings.paper(**SMALL), i.classes),
]:
    model = HDFA(settings).fit(data()[0][:153], i.NAMES[y[:153]])
    model.notes["mine"] = [1, "two"]
    model.save(f"{name}.safetensors")
    model, asked = HDFA.load(f"{name}.safetensors"), data(1, 3)[0]
    answers |= {name: model.predict_proba(asked), f"{name}/unknown": model.unknown_score(asked)}
    answers[f"{name}/thresholds"] = [snapshot_of(model).threshold(rate) for rate in (0.05, 0.2)]
keep("module", HDFA.load("classifier.safetensors").module())

hdfa("fit", "features.npz", "--out", "classifier-command.safetensors")
hdfa("evaluate", "classifier-command.safetensors", "features.npz", "--json", "scores.json")
with tempfile.TemporaryDirectory() as folder:
    hdfa("export", "classifier-table.safetensors", "--out", f"{folder}/c.onnx")
    metadata = {p.key: json.loads(p.value) for p in onnx.load(f"{folder}/c.onnx").metadata_props}
(i.V3 / "onnx-metadata.json").write_text(json.dumps(metadata) + "\n")

for name, settings in [
    ("few-shot", None),
    ("few-shot-paper", Settings.paper_few_shot(**SMALL, meta_batch=2)),
]:
    learner = wrappers.FewShotLearner(nn.Linear(i.DIM, 8), settings)
    learner.fit(*tasks(wrappers.OpenSetTasks, 2)).save(f"{name}.safetensors")
    found = learner.predict(*i.support(), q)
    answers |= {name: found.logits, f"{name}/unknown": found.unknown_scores}
    answers[f"{name}/rejected"] = found.rejected
trained = wrappers.FewShotLearner().fit(*tasks(wrappers.FewShotTasks, 2)).head()
for name, head in [("head-trained", trained), ("head", wrappers.HDFAHead())]:
    head.fit_(*i.support())
    answers |= {name: head(q), f"{name}/unknown": head.unknown_score(q)}
    keep(name, head)

zero = wrappers.ZeroShotLearner().fit(*tasks(wrappers.ZeroShotTasks, i.attributes()))
zero.save("zero-shot.safetensors")
unseen = {k: i.attributes()[k] for k in range(20, 24)}
answers["zero-shot"] = zero.predict(i.classes(1, 3, 24)[0], unseen, generalised=True)
answers["zero-shot/logits"] = zero._core(q, i.attributes()[20:])

for name, last in [("predictor", nn.Linear(8, 8)), ("network", HyperbolicClassifier(8))]:
    model, plugin = i.network(last), HDFAPlugin()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    strategy = Naive(model=model, optimizer=optimizer, train_mb_size=24, plugins=[plugin])
    data = TensorDataset(x, y)
    strategy.train(nc_benchmark(data, data, 2, False, per_exp_classes={0: 6}, seed=0).train_stream)
    module = plugin.predictor() if name == "predictor" else model.eval()
    answers[name] = module(q)
    keep(name, module)
    if name == "predictor":
        module.save("predictor-saved.safetensors")
        answers["predictor/unknown"] = module.unknown_score(q)
        answers["predictor/rejected"] = module.is_unknown(q, 0.3)

loss = HDFALoss(i.DIM, 8)
optimizer = torch.optim.SGD(loss.parameters(), 0.1)
for _ in range(10):
    optimizer.zero_grad()
    loss(x[::5], y[::5]).backward()
    optimizer.step()
keep("loss", loss)
answers["loss"] = loss.eval().classifier(q)
answers["loss/next"] = loss.train()(x[::7], y[::7])

for checkpoint, last in [(None, None), (i.V3 / "training.safetensors", 4)]:
    (model, pixels, labels), calls = i.pixel_problem(), []

    def entropy(images, targets, model=model, calls=calls, last=last):
        calls.append(1)
        if len(calls) == last:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(model(images), targets)

    with suppress(KeyboardInterrupt):
        train(model, entropy, pixels, labels, Schedule(3, 0.1, batch_size=4), 0, checkpoint)
        answers["training"] = model[1].weight

episodic = Settings.paper_few_shot(**SMALL, meta_batch=2)
for checkpoint, last in [(None, None), (i.V3 / "meta-training.safetensors", 6)]:
    core, stream, calls = EpisodicLearner(i.DIM, episodic), i.episodes(), []
    core.metric.fit(x, y)

    def outer(*parts, core=core, calls=calls, last=last):
        calls.append(1)
        if len(calls) == last:
            raise KeyboardInterrupt
        return core.loss(Batch(*parts))

    with suppress(KeyboardInterrupt):
        found = meta_train(
            core, outer, None, episodic, next_inputs=stream.__next__, checkpoint=checkpoint
        )
        answers["meta-training"] = found.losses

arrays = {k: np.asarray(v.detach() if torch.is_tensor(v) else v) for k, v in answers.items()}
np.savez("answers.npz", **arrays)
found = surface((*MODULES, ".sklearn", ".compare"))
lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in found.items()]
(i.V3 / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
