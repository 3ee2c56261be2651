import os
import runpy
import tempfile
import tracemalloc

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from mccr_dist.ranking import top_n, topn_kernel
from mccr_dist.ranking.topn_tiled import tiled_top_n


def brute_force(users, items, n, exclude=None, *, boost=None, offset=0, additions=None):
    scores = users.double() @ items.double().T + offset
    if additions is not None:
        scores += torch.from_numpy(additions.toarray())
    if boost is not None:
        scores[:, : boost.shape[1]] += boost
    if exclude is not None:
        scores[np.repeat(np.arange(len(users)), np.diff(exclude.indptr)), exclude.indices] = -torch.inf
    scores, indices = scores.sort(descending=True, stable=True)
    return scores[:, :n].float(), indices.masked_fill(scores == -torch.inf, -1)[:, :n]


def problem(user_count, item_count, width, *, boosted=0, excluded=0, spread=3, index_type=np.int32, seed=0):
    """Small whole numbers, so that every sum is exact and ties abound. Exclusions are unsorted and repeat."""
    random = np.random.default_rng(seed)

    def matrix(*shape):
        return torch.from_numpy(random.integers(-spread, spread + 1, shape)).float()

    counts = random.integers(0, excluded + 1 if item_count else 1, user_count)
    indices = random.integers(0, max(item_count, 1), counts.sum())
    exclude = sparse.csr_array((np.ones(len(indices)), indices, np.r_[0, counts.cumsum()]), (user_count, item_count))
    exclude.indices, exclude.indptr = exclude.indices.astype(index_type), exclude.indptr.astype(index_type)
    return {
        "users": matrix(user_count, width),
        "items": matrix(item_count, width),
        "exclude": exclude,
        "boost": matrix(user_count, boosted),
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["fused", "tiled"])
def either_path(request, monkeypatch):
    """Run a test once as it is, and once with the accelerators' path serving CPU tensors."""
    if request.param == "tiled":
        monkeypatch.setattr(topn_kernel, "fused_top_n", lambda *checked: tiled_top_n(*checked, tile=(48, 100)))


@st.composite
def problems(draw):
    item_count = draw(st.integers(0, 450))
    return problem(
        draw(st.integers(0, 140)),
        item_count,
        draw(st.integers(0, 20)),
        boosted=draw(st.integers(0, item_count)),
        excluded=draw(st.integers(0, 4 * item_count)),
        spread=draw(st.sampled_from([0, 1, 100])),
        index_type=draw(st.sampled_from([np.int32, np.int64])),
        seed=draw(st.integers(0, 2**32)),
    )


def test_any_problem_matches_brute_force(either_path):
    @settings(max_examples=100)
    @given(problems(), st.integers(0, 25) | st.integers(0, 500))
    def check(arguments, n):
        assert_same(top_n(n=n, **arguments), brute_force(n=n, **arguments))

    check()


def test_an_offset_and_sparse_additions_match_brute_force(either_path):
    @settings(max_examples=50)
    @given(problems(), st.integers(0, 25), st.sampled_from([2, 600]))
    def check(arguments, n, most):
        shape = arguments["exclude"].shape
        other = problem(*shape, 1, excluded=most, seed=n)  # unsorted, with repeats
        added = {"offset": other["items"][:, 0], "additions": other["exclude"] * 50}
        assert_same(top_n(n=n, **arguments, **added), brute_force(n=n, **arguments, **added))

    check()


@pytest.mark.usefixtures("either_path")
class TestEitherPath:
    @pytest.mark.parametrize("width", [1, 64, 260])
    def test_real_valued_scores(self, width):
        generator = torch.Generator().manual_seed(width)
        users, items = torch.randn(70, width, generator=generator), torch.randn(1500, width, generator=generator)
        scores, indices = top_n(users, items, 50)
        torch.testing.assert_close(scores, brute_force(users, items, 50)[0])
        torch.testing.assert_close(scores, (users.double() @ items.double().T).gather(1, indices).float())

    @pytest.mark.parametrize("boosted", [1, topn_kernel.BOOST_ROWS, topn_kernel.BOOST_ROWS + 1, 699, 700])
    def test_boost_reaches_only_the_first_items(self, boosted):
        arguments = problem(130, 700, 2, boosted=boosted, excluded=30)
        assert_same(top_n(n=700, **arguments), brute_force(n=700, **arguments))

    def test_ties_go_to_the_lower_index(self):
        items = torch.tensor([[-0.0], [1.0], [0.0], [1.0], [-0.0], [0.0]])
        assert top_n(torch.ones(1, 1), items, 5)[1].tolist() == [[1, 3, 0, 2, 4]]

    def test_rising_scores(self):
        assert top_n(torch.ones(1, 1), torch.arange(-500.0, 0)[:, None], 3)[1].tolist() == [[499, 498, 497]]

    def test_short_lists_are_padded_and_never_hold_an_excluded_item(self):
        exclude = sparse.csr_matrix(np.array([[0, 1, 1], [1, 1, 1]]))
        scores, indices = top_n(torch.ones(2, 1), torch.tensor([[-1.0], [2.0], [3.0]]), 10, exclude)
        assert indices.tolist() == [[0, -1, -1], [-1, -1, -1]]
        assert scores.tolist() == [[-1, -np.inf, -np.inf], [-np.inf] * 3]

    def test_a_stored_zero_excludes(self):
        exclude = sparse.csr_array(([0], [0], [0, 1]), shape=(1, 2))
        assert top_n(torch.ones(1, 1), torch.ones(2, 1), 2, exclude)[1].tolist() == [[1, -1]]

    @pytest.mark.parametrize(("user_count", "item_count", "n"), [(0, 5, 3), (4, 0, 3), (0, 0, 3), (4, 5, 0)])
    def test_empty_results(self, user_count, item_count, n):
        scores, indices = top_n(n=n, **problem(user_count, item_count, 4))
        assert scores.shape == indices.shape == (user_count, min(n, item_count))
        assert (scores.dtype, indices.dtype) == (torch.float32, torch.int64)

    def test_strided_input_that_requires_grad(self):
        arguments = problem(20, 40, 6, boosted=9, excluded=5)
        expected = brute_force(n=7, **arguments)
        for name in ("users", "items", "boost"):
            arguments[name] = arguments[name].T.contiguous().requires_grad_().T
        scores, indices = top_n(n=np.int64(7), **arguments)
        assert_same((scores, indices), expected)
        assert not scores.requires_grad

    def test_autocast_costs_no_precision(self):
        arguments = problem(20, 40, 6, spread=1000)
        with torch.autocast("cpu"):
            actual = top_n(n=7, **arguments)
        assert_same(actual, brute_force(n=7, **arguments))

    def test_input_is_left_unchanged(self):
        used, fresh = (problem(20, 40, 6, boosted=9, excluded=30, index_type=np.int64) for _ in range(2))
        top_n(n=7, **used)
        assert np.array_equal(used.pop("exclude").indices, fresh.pop("exclude").indices)
        assert_same(used, fresh)


def test_lists_do_not_depend_on_threads_or_blocks():
    generator = torch.Generator().manual_seed(0)
    users, items = torch.randn(333, 67, generator=generator), torch.randn(900, 67, generator=generator)
    exclude = problem(333, 900, 1, excluded=200)["exclude"]
    scores, indices = top_n(users, items, 20, exclude)
    assert_same(top_n(users[77:80], items, 20, exclude[77:80]), (scores[77:80], indices[77:80]))
    torch.set_num_threads(3)
    assert_same(top_n(users, items, 20, exclude), (scores, indices))


def test_equal_items_tie_exactly_wherever_they_lie():
    generator = torch.Generator().manual_seed(0)
    items = torch.randn(1, 67, generator=generator).expand(401, 67)
    assert (top_n(torch.randn(70, 67, generator=generator), items, 401)[1] == torch.arange(401)).all()


def test_memory_stays_far_below_users_times_items():
    arguments = problem(2000, 20_000, 4, excluded=5)
    top_n(n=1, **problem(1, 1, 1))
    tracemalloc.start()
    top_n(n=5, **arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak < 2000 * 20_000 * 4 / 50


def damaged(**arrays):
    exclude = sparse.csr_array(np.eye(3, 5))
    for name, values in arrays.items():
        setattr(exclude, name, np.array(values))
    return exclude


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": -1}, "n must be"),
        ({"n": 2.5}, "n must be"),
        ({"users": np.ones((3, 2), np.float32)}, "users must be a torch tensor"),
        ({"users": torch.ones(2)}, "users must have two dimensions"),
        ({"items": torch.ones(5, 2).double()}, "items must be float32"),
        ({"items": torch.ones(5, 3)}, "same width, not 2 and 3"),
        ({"items": torch.ones(5, 2, device="meta")}, "one device"),
        ({"boost": torch.ones(3, 2).to_sparse()}, "boost must be dense"),
        ({"boost": torch.ones(2, 5)}, "boost must have shape"),
        ({"boost": torch.ones(3, 6)}, "boost must have shape"),
        ({"exclude": np.eye(3, 5)}, "CSR matrix, not ndarray"),
        ({"exclude": sparse.csc_array((3, 5))}, "CSR matrix, not csc_array"),
        ({"exclude": sparse.csr_array((3, 4))}, "exclude must have shape"),
        ({"exclude": damaged(indices=[0, 1, 5])}, "outside 0 to 4"),
        ({"exclude": damaged(indices=[0, -1, 2])}, "outside 0 to 4"),
        ({"exclude": damaged(indptr=[0, 2, 1, 3])}, "indptr"),
        ({"exclude": damaged(indptr=[0, 1, 2, 9])}, "indptr"),
        ({"users": torch.full((3, 2), 1e30), "items": torch.full((5, 2), -1e30)}, "overflow"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        top_n(**{"n": 2} | problem(3, 5, 2) | change)


@pytest.mark.parametrize("name", ["users", "items", "boost"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_input_is_refused(name, value):
    arguments = problem(30, 50, 8, boosted=20)
    arguments[name][17, 3] = value
    with pytest.raises(ValueError, match=f"{name} must be finite"):
        top_n(n=2, **arguments)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_matches_brute_force():
    arguments = problem(1100, 17_000, 16, boosted=300, excluded=100)
    on_device = {name: value.cuda() if torch.is_tensor(value) else value for name, value in arguments.items()}
    scores, indices = top_n(n=50, **on_device)
    assert scores.is_cuda and indices.is_cuda
    assert_same((scores.cpu(), indices.cpu()), brute_force(n=50, **arguments))


class TestReadOnlyInstall:
    @pytest.fixture
    def load(self, tmp_path, monkeypatch):
        """Load a compiled function afresh. Plain files block the usual cache folders, even for root."""
        source = tmp_path / "doubling.py"
        source.write_text("from mccr_dist.jit import cached_jit\n@cached_jit\ndef double(x): return 2 * x\n")
        for blocked in ("__pycache__", "home"):
            (tmp_path / blocked).touch()
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setattr(numba.config, "CACHE_DIR", "")
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        return lambda: runpy.run_path(str(source), run_name="__main__")["double"]

    def test_code_is_cached_in_the_temporary_folder(self, load):
        first, second = load(), load()
        assert first(2) == second(2) == 4
        assert not first.stats.cache_hits and second.stats.cache_hits
        assert numba.config.CACHE_DIR == ""

    def test_a_folder_open_to_others_is_not_used(self, load, tmp_path):
        folder = tmp_path / f"mccr-numba-{os.getuid()}"
        folder.mkdir()
        folder.chmod(0o777)
        assert load()(2) == 4
        assert not list(folder.iterdir())

    def test_no_writable_folder_at_all(self, load, tmp_path, monkeypatch):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "home"))
        assert load()(2) == 4
