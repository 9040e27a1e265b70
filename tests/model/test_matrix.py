"""The sparse kernels, against dense algebra."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import dense, scattered, seeded, sparse
from scipy import stats
from torch.testing import assert_close

from bpfis.inference.mcmc.kernels.schedule import colours
from bpfis.inference.scoring import top
from bpfis.model.rng import keyed_uniform
from bpfis.model.sparse.matrix import Sparse

seeds = st.integers(0, 10_000)
matrices = st.builds(
    lambda rows, columns, seed, density: scattered(rows, columns, seeded(seed), density),
    st.integers(1, 9),
    st.integers(1, 7),
    seeds,
    st.sampled_from([0.5, 0.2, 1.0, 0.0]),
)


@given(matrices, st.sampled_from([(), (1,), (3,), (2, 3)]))
def test_products_and_their_gradients(matrix, shape):
    generator, compressed = seeded(0), sparse(matrix)
    table = torch.randn(matrix.shape[1], *shape, generator=generator).requires_grad_()
    values, whole = compressed.weights.clone().requires_grad_(), matrix.clone().requires_grad_()
    found, expected = replace(compressed, values=values) @ table, torch.tensordot(whole, table, 1)
    assert_close(found, expected)
    assert_close(compressed @ table.detach(), expected)
    if compressed.entries:
        pull = torch.randn(expected.shape, generator=generator)
        of_table, of_matrix = torch.autograd.grad(expected, [table, whole], pull)
        gradients = torch.autograd.grad(found, [table, values], pull)
        assert_close(gradients, (of_table, of_matrix[matrix != 0]))


def test_picking_rows_adds_up_the_gradients_of_repeats():
    table = torch.arange(6.0).view(3, 2).requires_grad_()
    picked = Sparse.pick(torch.tensor([2, 0, 2]), 3) @ table
    assert_close(picked, table[[2, 0, 2]])
    assert torch.autograd.grad(picked.sum(), table)[0][:, 0].tolist() == [1, 0, 2]


@given(matrices, st.booleans())
def test_rearrangements(matrix, binary):
    compressed = sparse(matrix)
    if binary:
        matrix, compressed = (matrix != 0).float(), replace(compressed, values=None)
    other = scattered(*matrix.shape, seeded(1))
    assert_close(dense(compressed.T), matrix.T)
    assert_close(dense(compressed.power(3)), matrix**3)
    assert_close(dense(compressed.joined(sparse(other))), matrix + other)
    assert_close(dense(compressed.above(sparse(other))), torch.cat([matrix, other]))
    rows = torch.tensor([len(matrix) - 1, -1, 0, 0])
    assert_close(dense(compressed.take(rows)), matrix[rows] * (rows >= 0)[:, None])


@given(matrices, st.sampled_from([2, 3]))
def test_combinations_list_each_rows_sets(matrix, order):
    compressed = sparse(matrix)
    starts, members, values = compressed.combinations(order)
    codes = torch.stack([compressed.columns[member] for member in members], 1)
    for row, start, stop in zip(matrix, starts, starts[1:], strict=False):
        expected = [list(one) for one in combinations(row.nonzero()[:, 0].tolist(), order)]
        assert codes[start:stop].tolist() == expected
        assert_close(values[start:stop], row[codes[start:stop]].prod(1))


@given(matrices)
def test_no_row_holds_two_columns_of_one_colour(matrix):
    colour = colours(sparse(matrix))
    for row in matrix:
        assert len(colour[row != 0].unique()) == row.count_nonzero()


@pytest.mark.parametrize("lengths", [[5000], [0, 64, 0, 0, 900, 128, 1, 0], [64] * 3 + [1000]])
def test_long_rows_in_pieces_give_the_same_product(monkeypatch, lengths):
    monkeypatch.setattr("bpfis.model.compiled.DEVICES", ())  # as on a GPU
    matrix = torch.randn(len(lengths), 5000, generator=seeded(0))
    matrix *= torch.arange(5000) < torch.tensor(lengths)[:, None]
    table, compressed = torch.randn(5000, 3, generator=seeded(1)), sparse(matrix)
    assert_close(compressed @ table, matrix @ table, atol=1e-3, rtol=1e-4)
    assert "pieces" in vars(compressed) and compressed.pieces[0].lengths.max() <= 64


@given(seeds, st.sampled_from([1, 7, 100, 333]), st.integers(1, 12), st.sampled_from([2, 9, 999]))
def test_top_is_a_stable_sort(seed, rows, k, levels):
    generator = seeded(seed)
    scores = torch.randint(levels, (rows, 4), generator=generator).float() - 1
    scores[torch.rand(rows, 4, generator=generator) < torch.tensor([0, 0.3, 0.97, 1])] = -torch.inf
    expected = [
        (column, row, rank)
        for column, values in enumerate(scores.T.tolist())
        for rank, row in enumerate(sorted(range(rows), key=lambda row: -values[row])[:k], 1)
        if values[row] > -torch.inf
    ]
    assert list(zip(*(part.tolist() for part in top(scores, k)), strict=True)) == expected


def test_keyed_noise_is_uniform_and_uncorrelated():
    keys, draws = torch.arange(2000), torch.arange(4)
    parts = [keyed_uniform(*name, keys, draws, 3) for name in [(0, "user"), (0, "item")]]
    noise = torch.cat(parts, 1).flatten(1)
    assert noise.min() > 0 and noise.max() < 1
    assert stats.kstest(noise.flatten().numpy(), "uniform").pvalue > 0.001
    columns = torch.cat([noise[1:], noise[:-1]], 1)
    assert (columns.T.corrcoef() - torch.eye(48)).abs().max() < 4.5 / 2000**0.5


@pytest.mark.parametrize("seed", [1, 2, 7])
def test_seeds_do_not_share_keyed_noise(seed):
    keys, draws = torch.arange(256), torch.arange(1)
    first, second = (keyed_uniform(one, "user", keys, draws, 1) for one in (0, seed))
    assert torch.isin(first, second).float().mean() < 0.02


@given(st.lists(st.integers(-1, 499), min_size=1, max_size=9), st.integers(0, 5))
def test_keyed_noise_does_not_depend_on_the_batch(keys, draw):
    whole = keyed_uniform(3, "item", torch.arange(-1, 500), torch.arange(6), 2)
    keys = torch.tensor(keys)
    some = keyed_uniform(3, "item", keys, torch.tensor([draw]), 2)
    assert torch.equal(some[:, 0], whole[keys + 1, draw])
