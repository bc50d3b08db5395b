import numpy as np
import pytest
import torch

from hdfa_plugins.continual.drift import compensate_drift, compensate_small_drift
from hdfa_plugins.continual.samples import herd
from hdfa_plugins.core.preprocessing import FeatureTransform
from hdfa_plugins.core.statistics import ClassStatistics
from hdfa_plugins.core.summaries import Block
from hdfa_plugins.core.unknown import calibration_samples, leaving_out


def samples(classes=3, count=200, dim=6):
    x = torch.randn(classes, count, dim) @ torch.randn(classes, dim, dim) + 3 * torch.randn(
        classes, 1, dim
    )
    return x.double()


def gathered(x, rank, pieces=1):
    statistics = ClassStatistics(x.shape[-1], rank).double()
    for piece in x.tensor_split(pieces, 1):
        statistics.add(Block(10 * label, rows) for label, rows in enumerate(piece))
    return statistics


def covariances(statistics):
    moments = statistics.moments()
    return (
        moments.basis
        @ (moments.factor.mT @ moments.factor + moments.residual.diag_embed())
        @ moments.basis.mT
    )


@pytest.mark.parametrize("pieces", [1, 7, 200])
def test_a_stream_gives_the_exact_moments_at_full_rank(pieces):
    x = samples()
    statistics, exact = gathered(x, 6, pieces), torch.stack([part.T.cov() for part in x])
    torch.testing.assert_close(statistics.mean, x.mean(1))
    torch.testing.assert_close(covariances(statistics), exact)
    torch.testing.assert_close(statistics.pooled(), 199 * exact.sum(0))


@pytest.mark.parametrize("pieces", [1, 7])
def test_truncation_keeps_the_trace_and_the_leading_direction(pieces):
    x = samples()
    statistics, exact = gathered(x, 2, pieces), torch.stack([part.T.cov() for part in x])
    torch.testing.assert_close(
        covariances(statistics).diagonal(0, 1, 2).sum(1),
        exact.diagonal(0, 1, 2).sum(1),
        rtol=5e-3,  # A truncated factor is rounded.
        atol=0,
    )
    leading = torch.linalg.eigh(exact).eigenvectors[..., -1]
    assert torch.cosine_similarity(statistics.factor[:, 0], leading).abs().min() > 0.99


def test_single_samples_add_up_beside_a_large_truncated_class():
    x = samples(1, 2400)
    statistics = gathered(x[:, :1600], 2)
    for row in x[0, 1600:]:
        statistics.add([Block(0, row[None])])
    assert float(statistics.pooled().trace() / x[0].T.cov().trace()) == pytest.approx(
        2399, rel=0.02
    )


def test_merging_equals_gathering_together():
    x = samples()
    first = gathered(x[:2, :50], 6)
    first.merge(gathered(x[:, 50:], 6))
    torch.testing.assert_close(covariances(first)[:2], covariances(gathered(x[:2], 6)))
    assert first.count.tolist() == [200, 200, 150]


@pytest.mark.parametrize("dim", [5, 20, 60])
def test_a_class_is_summarised_alike_whatever_others_come_with_it(dim):
    sizes = [1, 2, 3, 7, 9, 12, 13, 15, 40, 55, 70, 100, 120]
    blocks = [Block(k, samples(1, n, dim)[0], torch.rand(n) + 0.5) for k, n in enumerate(sizes)]
    later = [Block(k, rows[:8] + 1) for k, rows, _ in blocks]

    def summarised(*calls):
        statistics = ClassStatistics(dim, 12).double()
        for own in calls:
            statistics.add(own)
        share, offset, factor, spread = statistics.subclusters
        within = torch.einsum("ck,ckqd,ckqe->cde", share, factor, factor)
        scatters = statistics.factor.mT @ statistics.factor, offset.mT * share[:, None] @ offset
        return statistics.mean, statistics.residual, *scatters, within, (share * spread).sum(1)

    for calls in ([blocks], [blocks, later]):
        alone = (summarised(*([own[k]] for own in calls)) for k in range(len(sizes)))
        expected = tuple(map(torch.cat, zip(*alone, strict=True)))
        torch.testing.assert_close(summarised(*calls), expected)


def test_state_does_not_grow_with_the_samples():
    sizes = [
        [t.shape for t in gathered(samples(count=n, dim=1024), 3).buffers()] for n in (300, 900)
    ]
    assert sizes[0] == sizes[1]
    assert 1000 * 2048 * 4 * ClassStatistics(2048, 64).rank < 3e8


@pytest.mark.parametrize("compensate", [compensate_small_drift, compensate_drift])
def test_exemplars_move_the_statistics_through_drift(compensate):
    x = samples(classes=4, count=400)
    moved = x @ (torch.eye(6) + 0.2 * torch.randn(6, 6)).double() + 2
    statistics, truth = gathered(x, 6), gathered(moved, 6)
    before = (
        (covariances(statistics) - covariances(truth)).norm(),
        (statistics.mean - truth.mean).norm(dim=1),
    )
    # The last class has no exemplars, and follows the others.
    labels = torch.tensor([0, 10, 20]).repeat_interleave(20)
    pair = x[:3, :20].flatten(0, 1), moved[:3, :20].flatten(0, 1)
    statistics = compensate(statistics, *pair, labels)
    assert (covariances(statistics) - covariances(truth)).norm() < 0.5 * before[0]
    assert ((statistics.mean - truth.mean).norm(dim=1) < 0.4 * before[1]).all()


def test_a_moved_class_has_the_variance_that_old_features_cannot_predict():
    x = samples(classes=4, count=2000)
    moved = torch.cat([x[..., :3], 2 * torch.randn_like(x[..., 3:])], -1)
    statistics, pair = gathered(x[:2], 6), (x[2:].flatten(0, 1), moved[2:].flatten(0, 1))
    labels = torch.tensor([20, 30]).repeat_interleave(2000)
    widened, plain = (
        compensate(statistics, *pair, labels).pooled().diagonal()[3:] / 3998
        for compensate in (compensate_drift, compensate_small_drift)
    )
    assert ((widened - 4).abs() < 0.4).all()
    assert (plain < 2).all()


@pytest.mark.parametrize("count", [5, 40])
def test_leaving_calibration_samples_out_equals_never_having_seen_them(count):
    x, statistics = samples(count=count, dim=12), ClassStatistics(12, 12, 3 * count).double()
    statistics.add((Block(10 * label, rows) for label, rows in enumerate(x)), 3)
    chosen = torch.arange(3 * count) % count < 2
    kept = torch.cdist(x, calibration_samples(statistics, chosen)[None]).amin(-1) > 1e-4
    rest, truth = leaving_out(statistics, chosen), gathered(x[kept].view(3, -1, 12), 12)
    torch.testing.assert_close(rest.mean, truth.mean)
    assert (covariances(rest) - covariances(truth)).norm() < 1e-3 * covariances(truth).norm()


@pytest.mark.parametrize("pieces", [1, 4])
def test_weights_give_numpys_weighted_moments(pieces):
    x, weights, statistics = samples(1)[0], torch.rand(200).double(), ClassStatistics(6, 6).double()
    for rows in torch.arange(200).chunk(pieces):
        statistics.add([Block(0, x[rows], weights[rows])])
    torch.testing.assert_close(statistics.mean[0], weights @ x / weights.sum())
    torch.testing.assert_close(statistics.size[0], weights.sqrt().sum() ** 2 / weights.sum())
    exact = torch.from_numpy(np.cov(x.T, aweights=weights, ddof=0))
    torch.testing.assert_close(statistics.pooled() / statistics.size, exact)


@pytest.mark.parametrize("pieces", [1, 3])
def test_subclusters_find_the_modes_and_add_up_to_their_class(pieces):
    modes = 20 * torch.eye(4, 6).double()
    x = modes[torch.arange(240) % 4] + samples(1, 240)[0] / 4
    statistics = gathered(x[None], 6, pieces)
    share, offset, factor, spread = (
        t[0, statistics.subclusters.share[0] > 0] for t in statistics.subclusters
    )
    assert (share * 240).min() > 2.99 and float(share.sum()) == pytest.approx(1, abs=1e-5)
    assert torch.cdist(offset + x.mean(0) - x[:4].mean(0) + modes.mean(0), modes).amin(1).max() < 5
    whole = torch.einsum("k,kqd,kqe->de", share, factor, factor) + offset.mT * share @ offset
    assert (whole - x.T.cov(correction=0)).norm() < 0.01 * whole.norm()
    assert share @ spread < 0.3


def test_herded_exemplars_match_the_mean_better_than_random_ones():
    x = torch.randn(300, 16)
    chosen = herd(x, 20)
    assert len(set(chosen)) == 20
    errors = [(x[torch.randperm(300)[:20]].mean(0) - x.mean(0)).norm() for _ in range(50)]
    assert (x[chosen].mean(0) - x.mean(0)).norm() < min(errors)
    assert sorted(herd(x[:3], 20)) == [0, 1, 2]


def test_the_transform_takes_its_scale_from_the_data():
    x, embedded = torch.randn(100, 8), []
    for features in (x, 1e4 * x + 7):
        transform = FeatureTransform(8)
        for part in features.split(30):
            transform.observe(part)
        embedded.append(transform(features))
    torch.testing.assert_close(*embedded, atol=1e-4, rtol=1e-4)
    near, far = (FeatureTransform(2)(torch.tensor([norm, 0.0])).norm() for norm in (4.0, 8.0))
    assert near < far < 1.05
