"""What quantplug/serving/attention/internals.py says of vLLM, and the parts of the back end that need no engine.

test_kv_cache.py runs the hooks in a real engine: `choose_attention_backend`, `watch_start_up`, `watch_requests` and
`run_prompt` in every test, `watch_reloads` in those that reload, and `offloaded_during_sleep` in the one that sleeps.
"""

import inspect
import random
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.worker_base import WorkerWrapperBase

from quantplug import OptionError
from quantplug.kernels.attention import HEAD_SIZES, Scoring
from quantplug.methods import register
from quantplug.serving.attention import dense, internals, refusals
from quantplug.serving.attention.owners import Owners
from tests.kernels.test_attention import worst_error
from tests.serving.kv_audit import needs_vllm_0_36


def test_vllm_0_35_is_refused_before_anything_else_is_read(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.35.0")
    with pytest.raises(OptionError, match=r"vLLM 0\.35\.0\. It needs 0\.36"):
        refusals.check_engine(None)


def test_engines_are_watched_once():
    register()
    register()
    for method in (EngineArgs.create_engine_config, WorkerWrapperBase.init_device):
        assert not hasattr(method.__wrapped__, "__wrapped__")


@needs_vllm_0_36
def test_the_longest_steps_leave_room_for_a_drafter():
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(num_speculative_tokens=3, max_num_new_slots_for_drafting=1),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=64),
        model_config=SimpleNamespace(max_model_len=256),
    )
    assert (internals.longest_decode(config), internals.longest_prompt(config)) == (5, 63)


def test_the_model_is_ready_only_when_all_of_it_is_awake():
    calls = []
    names = "sleep", "wake_up", "discard", "set_kv_cache_reclaimable", "reload_weights", "finish_weight_update"
    worker = SimpleNamespace(**dict.fromkeys(names, lambda *_, **__: None))
    worker.model_runner = SimpleNamespace(req_states=SimpleNamespace(req_id_to_index={}))
    internals.watch_reloads(worker, partial(calls.append, "emptied"), partial(calls.append, "replaced"), calls.append)
    worker.sleep(level=2)
    worker.wake_up(tags=["weights"])
    worker.finish_weight_update()
    assert calls == ["emptied", "replaced"]
    worker.wake_up(["kv_cache"])
    assert calls == ["emptied", "replaced", False]


def test_a_row_has_one_owner_and_a_ticket_is_never_given_twice():
    draw, owners, running, tickets = random.Random(0), Owners(6, torch.device("cpu")), {}, set()
    owners.set_rows(3)
    for _ in range(300):
        request = draw.randrange(6)
        if running.pop(request, None) is None:
            owners.admit(request)
            running[request] = ()
        else:
            owners.release(request)
        batch = draw.sample(list(running), len(running))
        owners.begin_step(np.array(batch, dtype=np.intp))
        for request, (row, ticket) in zip(batch, owners.of_batch.tolist(), strict=False):
            assert running[request] in ((row, ticket), (-1, ticket)) if running[request] else ticket not in tickets
            running[request] = row, ticket
            tickets.add(ticket)
        rows = [row for row, _ in running.values() if row >= 0]
        assert len(set(rows)) == len(rows) == min(3, len(running))


@needs_vllm_0_36
def test_tritons_attention_takes_our_arguments(monkeypatch):
    signature = inspect.signature(internals.triton_attention())
    bound = []
    monkeypatch.setattr(internals, "triton_attention", lambda: lambda **given: bound.append(signature.bind(**given)))
    rows = dense.Rows(torch.tensor([0, 2, 5], dtype=torch.int32), 3)
    x = torch.zeros(5, 1, 64)
    dense.triton_attention(x, x, x, rows, rows, Scoring(0.1), x)
    assert bound[0].arguments["block_table"][:, :2].tolist() == [[0, 1], [2, 3]]


@pytest.mark.gpu
@needs_vllm_0_36
@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("extra", [None, "window", "softcap", "sinks"])
@pytest.mark.parametrize("is_triton", [False, True])
def test_vllms_attention_for_prompts_agrees_with_the_reference(size, extra, is_triton):
    """The queries and the output are slices of heads, as when a long prefix is unpacked."""
    device = torch.device("cuda")
    extras = {"window": 40, "softcap": 2.0, "sinks": torch.randn(8, device=device) * 3}
    scoring = Scoring(size**-0.5, **{extra: extras[extra]} if extra else {})
    query_rows, key_rows = (
        dense.Rows(torch.tensor([*accumulate(counts, initial=0)], dtype=torch.int32, device=device), max(counts))
        for counts in ([9, 200, 33], [9, 517, 64])
    )
    queries = torch.randn(242, 16, size, dtype=torch.bfloat16, device=device)[:, 8:]
    keys, values = torch.randn(2, 590, 2, size, dtype=torch.bfloat16, device=device)
    out, expected = torch.zeros(2, 242, 16, size, dtype=torch.bfloat16, device=device)[:, :, 8:]
    chosen = dense.dense_attention(device, size, extra == "sinks", extra == "softcap")
    (dense.triton_attention if is_triton else chosen)(queries, keys, values, query_rows, key_rows, scoring, out)
    dense.reference_attention(queries, keys, values, query_rows, key_rows, scoring, expected)
    assert worst_error(out, expected.double()) < 0.02
