"""Wrote `v1/`. It runs only with commit aecee81 first on the path, and never needs to again."""

import json
import tempfile
from contextlib import suppress

import inputs as i
import learn2learn as l2l
import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import Naive
from safetensors.torch import save_file
from surface import surface
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins import HDFA, HDFALoss, HyperbolicClassifier, Settings
from hdfa_plugins import learn2learn as wrappers
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.cli import main
from hdfa_plugins.core.episodic import Batch, EpisodicLearner
from hdfa_plugins.core.meta import meta_train
from hdfa_plugins.data import ClassSplit, FeatureSet, write_features
from hdfa_plugins.experiments.training import Schedule, train

SMALL = {"meta_steps": 12, "flow_width": 4, "meta_lr": 0.01}
answers, (x, y), q = {}, i.classes(), i.queries()
torch.manual_seed(0)
i.V1.mkdir(exist_ok=True)


def hdfa(*arguments):
    with suppress(SystemExit):
        main([str(argument) for argument in arguments])


def keep(name, module):
    state = {key: t.contiguous().clone() for key, t in module.state_dict().items()}
    save_file(state, i.V1 / f"{name}.safetensors")


def tasks(wrapper, argument):
    data, t = l2l.data.MetaDataset(TensorDataset(*i.classes(total=24))), l2l.data.transforms
    for part in (range(12), range(12, 20)):
        steps = [t.FusedNWaysKShots(data, 3, 6, filter_labels=list(part)), t.LoadData(data)]
        yield wrapper(l2l.data.Taskset(data, steps), argument, episodes=20)


names = tuple(i.NAMES.tolist())
split = ClassSplit([0, 1, 2, 3], [4, 5], [6, 7])
write_features(i.V1 / "features.npz", FeatureSet(x, y, names, torch.arange(240) % 3 > 0, split))
options = ["--methods", "ncm", "--base", 6, "--steps", 1, "--json", "tests/released/v1/results.json"]
hdfa("cil", "tests/released/v1/features.npz", *options)

for name, settings, labels in [
    ("classifier", Settings(**SMALL), i.NAMES[y]),
    ("classifier-paper", Settings.paper(**SMALL), y.numpy()),
]:
    model = HDFA(settings).fit(x[:153], labels[:153])
    model.notes["mine"] = [1, "two"]
    model.save(i.V1 / f"{name}.safetensors")
with tempfile.TemporaryDirectory() as folder:
    np.savez(f"{folder}/base.npz", features=x[:180], labels=y[:180])
    out = i.V1 / "classifier-command.safetensors"
    hdfa("fit", f"{folder}/base.npz", "--out", out, "--set", "flow_width=4")
for name in ("classifier", "classifier-paper", "classifier-command"):
    answers[name] = HDFA.load(i.V1 / f"{name}.safetensors").predict_proba(q)

episodic = Settings.episodic(**SMALL, meta_batch=2)
learner = wrappers.FewShotLearner(nn.Linear(i.DIM, 8), episodic)
learner.fit(*tasks(wrappers.OpenSetTasks, 2)).save(i.V1 / "few-shot.safetensors")
found = learner.predict(*i.support(), q)
answers |= {"few-shot": found.logits, "unknown": found.unknown_scores, "rejected": found.rejected}
trained = wrappers.FewShotLearner(settings=episodic).fit(*tasks(wrappers.FewShotTasks, 2)).head()
for name, head in [("head-trained", trained), ("head", wrappers.HDFAHead())]:
    head.fit_(*i.support())
    answers[name] = head(q)
    keep(name, head)

zero = wrappers.ZeroShotLearner(settings=episodic)
zero.fit(*tasks(wrappers.ZeroShotTasks, i.attributes())).save(i.V1 / "zero-shot.safetensors")
unseen = {k: i.attributes()[k] for k in range(20, 24)}
answers["zero-shot"] = zero.predict(i.classes(1, 3, 24)[0], unseen, generalised=True)
answers["zero-shot-logits"] = zero._core(q, i.attributes()[20:])

for name, last in [("predictor", nn.Linear(8, 8)), ("network", HyperbolicClassifier(8))]:
    model, plugin = i.network(last), HDFAPlugin(**SMALL)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    strategy = Naive(model=model, optimizer=optimizer, train_mb_size=24, plugins=[plugin])
    data = TensorDataset(x, y)
    strategy.train(nc_benchmark(data, data, 2, False, per_exp_classes={0: 6}, seed=0).train_stream)
    module = plugin.predictor() if name == "predictor" else model.eval()
    answers[name] = module(q)
    keep(name, module)

loss = HDFALoss(i.DIM, 8)
optimizer = torch.optim.SGD(loss.parameters(), 0.1)
for _ in range(10):
    optimizer.zero_grad()
    loss(x[::5], y[::5]).backward()
    optimizer.step()
keep("loss", loss)
answers["loss"] = loss.eval().classifier(q)

for checkpoint, last in [(None, None), (i.V1 / "training.safetensors", 4)]:
    (model, pixels, labels), calls = i.pixel_problem(), []

    def entropy(images, targets, model=model, calls=calls, last=last):
        calls.append(1)
        if len(calls) == last:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(model(images), targets)

    with suppress(KeyboardInterrupt):
        train(model, entropy, pixels, labels, Schedule(3, 0.1, batch_size=4), 0, checkpoint)
        answers["training"] = model[1].weight

for checkpoint, last in [(None, None), (i.V1 / "meta-training.safetensors", 6)]:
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
np.savez(i.V1 / "answers.npz", **arrays)
lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items()]
(i.V1 / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
