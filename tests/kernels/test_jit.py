"""The cache of compiled kernels."""

import multiprocessing

import pytest
import torch

from quantplug import KernelError, QuantLinear
from quantplug.kernels.cuda.runtime import jit
from tests.support import assert_right, make_weight


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Return a function that builds a tiny kernel, and counts the compilations in `build.count`."""
    monkeypatch.setenv("QUANTPLUG_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "fill.cu").write_text('extern "C" __global__ void fill(int* out) { *out = VALUE; }')
    compile_source = jit._compile

    def counted(*arguments):
        run.count += 1
        return compile_source(*arguments)

    def run(value=1, architecture="sm_80"):
        return jit.build(tmp_path / "fill.cu", {"VALUE": value}, architecture)

    run.count = 0
    monkeypatch.setattr(jit, "_compile", counted)
    return run


def test_key_holds_options_architecture_and_compiler(build, monkeypatch):
    assert build() == build() and build.count == 1
    assert len({build(), build(2), build(architecture="sm_90")}) == 3
    monkeypatch.setattr(jit, "compiler_version", lambda: (99, 0))
    build()
    assert build.count == 4


def test_edit_recompiles_its_own_folder_alone(build, tmp_path):
    def rebuild_with(path):
        path.parent.mkdir(exist_ok=True)
        path.write_text("// a new header")
        jit._sources.cache_clear()
        jit._folder_digest.cache_clear()
        build()
        return build.count

    build()
    assert rebuild_with(tmp_path / "other/new.cuh") == 1
    assert rebuild_with(tmp_path / "new.cuh") == 2


def test_truncated_or_swapped_file_is_rebuilt(build, tmp_path):
    cubins = build(1), build(2)
    first, second = (tmp_path / "cache/kernels").iterdir()
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-10])
    assert (build(1), build(2)) == cubins and build.count == 4


def test_unwritable_cache_warns_once(build, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in the way")
    assert build() == build() and build.count == 2
    assert caplog.text.count("QUANTPLUG_CACHE_DIR") == 1


def test_compiler_errors_are_passed_on(build):
    with pytest.raises(KernelError, match='"nonsense" is undefined'):
        build("nonsense")


@pytest.mark.gpu
def test_two_processes_start_at_once_on_one_cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_CACHE_DIR", str(tmp_path))
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    processes = [context.Process(target=prepare_and_check, args=(barrier,)) for _ in range(2)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert [process.exitcode for process in processes] == [0, 0]
    assert {path.suffix for path in (tmp_path / "kernels").iterdir()} == {".bin"}


def prepare_and_check(barrier):
    weight = make_weight(512, 1024, device="cuda")
    x = torch.randn(20, 1024).half().cuda()
    barrier.wait(120)
    assert_right(QuantLinear.from_weight(weight, kernel="cuda")(x), x, weight)
