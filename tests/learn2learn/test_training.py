"""Training a backbone through the head: in a loop, in Lightning, and in `fit`."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from hdfa_plugins import Settings
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks, HDFAHead, ZeroShotTasks

Y = torch.arange(60).repeat_interleave(12)
_generator = torch.Generator().manual_seed(0)
# Four columns tell the classes apart, and twenty are loud noise.
X = torch.randn(720, 24, generator=_generator) * torch.tensor([0.2] * 4 + [2.0] * 20)
X[:, :4] += torch.randn(60, 4, generator=_generator)[Y]
TRAIN, VAL = (Subset(TensorDataset(X, Y), rows) for rows in (range(480), range(480, 720)))


def network():
    return nn.Sequential(nn.Linear(24, 6), nn.BatchNorm1d(6))


@pytest.mark.parametrize("changes", [{}, {"transductive": True}, {"estimator": "local"}], ids=str)
def test_a_batch_of_episodes_is_answered_as_each_is_alone(changes):
    support, query = torch.randn(2, 5, 8), torch.randn(2, 7, 8)
    labels = [["a", "b", "c", "a", "b"], ["z", "y", "y", "y", "x"]]
    head = HDFAHead(support, labels, **changes)
    assert head.classes.tolist() == [["a", "b", "c"], ["x", "y", "z"]]
    for k in range(2):
        alone = HDFAHead(support[k], labels[k], **changes)
        torch.testing.assert_close(head(query)[k], alone(query[k]), atol=5e-3, rtol=0)
    with pytest.raises(ValueError, match="batch of episodes"):
        head(query[0])
    with pytest.raises(ValueError, match="equally many classes"):
        head.fit_(support, torch.tensor([[0, 0, 0, 1, 1], [0, 1, 2, 2, 2]]))


def test_the_head_takes_settings():
    head = HDFAHead(X[::60], Y[::60], settings=Settings.episodic(readout="distance"), scale=3.0)
    assert (head.core.settings.readout, head.core.settings.scale) == ("distance", 3.0)
    assert not torch.allclose(head(X[:5]), HDFAHead(X[::60], Y[::60])(X[:5]))


def test_a_head_is_fitted_again_at_another_width_unless_it_has_learned():
    head = HDFAHead(torch.eye(3), [0, 1, 2])
    head.fit_(torch.eye(5), range(5))
    assert head(torch.eye(5)).argmax(1).tolist() == list(range(5))
    learned = FewShotLearner().fit(*(FewShotTasks(p, episodes=4) for p in (TRAIN, VAL))).head()
    with pytest.raises(ValueError, match="made for 24"):
        learned.fit_(torch.eye(5), range(5))


def test_lightning_trains_a_backbone_through_the_head():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = nn.Linear(24, 6), HDFAHead()

        def forward(self, batch):
            self.head.fit_(self.backbone(batch.support), batch.support_labels)
            return self.head(self.backbone(batch.query)).flatten(0, 1), batch.query_labels.flatten()

        def training_step(self, batch):
            return nn.functional.cross_entropy(*self(batch))

        def validation_step(self, batch):
            logits, labels = self(batch)
            self.log("accuracy", (logits.argmax(1) == labels).float().mean(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    model, trainer = Model(), lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
    train, val = (DataLoader(FewShotTasks(p, episodes=n), 4) for p, n in ((TRAIN, 240), (VAL, 20)))
    before = trainer.validate(model, val)[0]["accuracy"]
    trainer.fit(model, train)
    assert trainer.validate(model, val)[0]["accuracy"] > max(0.75, before + 0.3)


@pytest.mark.parametrize("train_mode", [False, True])
def test_fit_trains_a_new_backbone(train_mode):
    backbone, tasks = (
        network().eval(),
        [FewShotTasks(p, episodes=n) for p, n in ((TRAIN, 999), (VAL, 20))],
    )
    learner = FewShotLearner(backbone, meta_batch=4)
    before = FewShotLearner(backbone).fit(*tasks).evaluate(tasks[1]).accuracy
    learner.fit(*tasks, backbone_lr=0.03, steps=60, train_mode=train_mode)
    assert learner.evaluate(tasks[1]).accuracy > max(75, before + 30)
    assert bool(backbone[1].running_mean.any()) == train_mode
    assert not any(part.training for part in backbone.modules())
    assert len(learner.history.losses) > 30 and not learner.settings.meta_steps
    with pytest.raises(ValueError, match="Set backbone_lr"):
        learner.fit(*tasks, train_mode=True)
    with pytest.raises(ValueError, match="steps is for"):
        learner.fit(*tasks, steps=5)


def test_a_data_set_stands_for_a_taskset():
    class Named(TensorDataset):
        def __getitem__(self, row):
            loaded.append(row)
            return X[row], self.targets[row]

    loaded, named = [], Named(X, Y)
    named.targets = [f"class {k}" for k in Y.tolist()]
    episode = FewShotTasks(named, shots=2, ways=3)[0]
    assert (len(episode.support), len(episode.query)) == (6, 30) and len(loaded) < 200
    rows = torch.cdist(episode.query, X).argmin(1).tolist()
    assert [named.targets[row] for row in rows] == episode.query_classes.tolist()

    attributes = torch.randn(60, 3)
    episode = ZeroShotTasks(VAL, attributes, queries=2)[0]
    assert torch.equal(episode.attributes, attributes[episode.classes]) and len(episode.query) == 10
    with pytest.raises(ValueError, match="overlap"):
        FewShotLearner().fit(FewShotTasks(TRAIN), FewShotTasks(Subset(TRAIN.dataset, range(120))))
    with pytest.raises(ValueError, match="neither"):
        FewShotTasks(X)
    with pytest.raises(ValueError, match="needs 50 classes"):
        FewShotTasks(VAL, ways=50)
