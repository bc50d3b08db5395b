import pytest
import torch
from torch import nn

pytest.importorskip("learn2learn")

from hdfa_plugins.learn2learn import FewShotLearner, OpenSetTasks, ZeroShotLearner, ZeroShotTasks
from tests.learn2learn.support import ATTRIBUTES, DIM, quick, three

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kind", "wrapper", "argument", "score"),
    [
        (FewShotLearner, OpenSetTasks, 2, "auroc"),
        (ZeroShotLearner, ZeroShotTasks, ATTRIBUTES, "t1"),
    ],
)
def test_a_learner_tuned_on_the_gpu_scores_the_same_on_the_cpu(
    kind, wrapper, argument, score, tmp_path
):
    train, val, test = three(wrapper, argument)
    learner = kind(nn.Linear(DIM, DIM), quick(), device="cuda").fit(train, val, backbone_lr=1e-3)
    learner.save(path := tmp_path / "learner.safetensors")
    on_gpu, on_cpu = (m.evaluate(test) for m in (learner, kind.load(path, nn.Linear(DIM, DIM))))
    assert getattr(on_gpu, score) > 60
    assert getattr(on_gpu, score) == pytest.approx(getattr(on_cpu, score), abs=1)


def test_the_head_keeps_full_precision_under_autocast():
    train, val, test = three(OpenSetTasks, 2)
    head, episode = FewShotLearner(settings=quick()).fit(train, val).head(), test[0]
    head.fit_(episode.support, episode.support_labels)
    expected = head(episode.query)
    with torch.autocast("cuda"):
        head.cuda().fit_(episode.support.cuda(), episode.support_labels.cuda())
        logits = head(episode.query.cuda())
    torch.testing.assert_close(logits.cpu(), expected, rtol=1e-3, atol=1e-3)
