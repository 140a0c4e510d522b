"""What works with FlashInfer's wrappers works with ours, and what it refuses, we refuse alike."""

import inspect
import subprocess
import sys

import pytest
import torch

from tests.kvcache.flashinfer_harness import capture_own_graph
from tests.kvcache.wrappers import DECODE, MLA, PREFILL, Requests, host_plans, ours, theirs

every_kind = pytest.mark.parametrize("kind", [DECODE, PREFILL, MLA])
both_modes = pytest.mark.parametrize("graph", [True, False])


def on_host(requests):
    return [array.cpu() for array in requests.arrays]


def three_requests(kind, device, lengths=(300, 9, 140), **options):
    queries = [1, 1, 1] if kind == DECODE else [2, 3, 1]
    return Requests(kind, device, 3, sum(queries), **options).arrange(queries, lengths)


@pytest.mark.integration
def test_the_package_still_imports_without_flashinfer():
    code = "import sys; sys.modules['flashinfer'] = None; import slotwise.kvcache"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.cuda
@pytest.mark.usefixtures("flashinfer")
class TestDropIn:
    @every_kind
    def test_it_is_a_subclass_with_the_same_signatures(self, kind):
        assert issubclass(ours(kind), theirs(kind))
        for name in "__init__", "plan", "run":
            signatures = (inspect.signature(getattr(each(kind), name)) for each in (ours, theirs))
            assert next(signatures) == next(signatures)

    @pytest.mark.rare
    @every_kind
    @both_modes
    def test_host_tensors_go_to_flashinfers_planner(self, device, kind, graph):
        requests = three_requests(kind, device)
        wrapper = requests.wrapper(graph=graph)
        for lengths, is_on_host in ((9, 9, 9), True), ((300, 9, 140), False), ((5, 600, 7), True):
            requests.arrange(requests.queries, lengths)
            requests.plan(wrapper, on_host(requests) if is_on_host else None)
            assert wrapper.planned_on_device != is_on_host
            requests.check(requests.run(wrapper))

    @every_kind
    def test_a_graph_captured_after_a_host_plan_follows_device_plans(self, device, kind):
        requests = three_requests(kind, device, (9, 9, 9))
        wrapper = requests.plan(requests.wrapper(), on_host(requests))
        requests.run(wrapper)
        replay, result = capture_own_graph(device, lambda: requests.run(wrapper))
        with host_plans(kind) as plans:
            requests.arrange(requests.queries[::-1], [300, 9, 640]).plan(wrapper)
        replay()
        assert (wrapper.planned_on_device, plans.call_count) == (True, 0)
        requests.check(result)

    @pytest.mark.parametrize("kind", [PREFILL, MLA])
    def test_a_smaller_graph_captured_after_a_host_plan_keeps_the_host_planning(self, device, kind):
        """Nothing in that graph would keep a schedule of ours inside its Q."""
        requests = three_requests(kind, device)
        wrapper = requests.plan(requests.wrapper())
        requests.arrange([1, 1, 1], [9, 9, 9]).plan(wrapper, on_host(requests))
        replay, result = capture_own_graph(device, lambda: requests.run(wrapper, 3))
        requests.arrange([1, 1, 1], [300, 9, 640]).plan(wrapper)
        replay()
        assert not wrapper.planned_on_device
        requests.check(result)

    def test_so_does_an_mla_graph_whose_clusters_hold_no_whole_query(self, device):
        requests = Requests(MLA, device, 3, 1, heads=128).arrange([1, 0, 0], [9, 9, 9])
        wrapper = requests.plan(requests.wrapper(), on_host(requests))
        requests.run(wrapper)
        replay, result = capture_own_graph(device, lambda: requests.run(wrapper))
        requests.arrange([0, 1, 0], [9, 300, 9]).plan(wrapper)
        replay()
        assert not wrapper.planned_on_device
        requests.check(result)

    @pytest.mark.rare
    @both_modes
    def test_a_custom_mask_goes_to_flashinfers_planner(self, device, graph):
        requests = three_requests(PREFILL, device, (30, 9, 14))
        masks = (
            torch.ones(count, length, device=device).tril(length - count).bool().flatten()
            for count, length in zip(requests.queries, requests.lengths, strict=True)
        )
        buffers = {}
        if graph:
            buffers["custom_mask_buf"] = torch.zeros(64, dtype=torch.uint8, device=device)
            buffers["mask_indptr_buf"] = torch.zeros_like(requests.arrays[0])
        wrapper = requests.wrapper(graph=graph, **buffers)
        requests.plan(wrapper, custom_mask=torch.cat(list(masks)))
        assert not wrapper.planned_on_device
        requests.check(requests.run(wrapper), causal=True)

    @pytest.mark.parametrize("kind", [DECODE, PREFILL])
    def test_an_option_that_we_do_not_plan_and_the_way_back(self, device, kind):
        requests = three_requests(kind, device)
        cores = {"use_tensor_cores": True} if kind == DECODE else {}
        wrapper = requests.wrapper(graph=False, **cores)
        for size in None, 4, -1:
            requests.check(requests.run(requests.plan(wrapper, fixed_split_size=size)))
            assert wrapper.planned_on_device == (size != 4)

    @pytest.mark.parametrize(
        ("kind", "constructed", "planned"),
        [
            (DECODE, {}, {"pos_encoding_mode": "ROPE_LLAMA"}),
            (DECODE, {"backend": "trtllm-gen"}, {}),
            (PREFILL, {}, {"pos_encoding_mode": "ALIBI"}),
            (PREFILL, {}, {"use_fp16_qk_reduction": True}),
            (PREFILL, {}, {"q_data_type": torch.float8_e4m3fn}),
            (PREFILL, {"backend": "fa3"}, {}),
            (MLA, {"backend": "fa3"}, {}),
            (MLA, {}, {"use_profiler": True}),
        ],
    )
    @both_modes
    def test_flashinfer_chooses_its_own_kernel_for_the_rest(
        self, device, kind, constructed, planned, graph
    ):
        """Those modules would take minutes to build, so this stops at FlashInfer's `plan`."""
        requests = three_requests(kind, device)
        wrapper = requests.wrapper(graph=graph, **constructed)
        fields = "_backend", "_requested_backend", "_use_tensor_cores", "_backend_type"
        before = [getattr(wrapper, name, None) for name in fields]
        if not constructed and not graph:
            requests.plan(wrapper)
        with host_plans(kind) as plans:
            plans.side_effect = lambda wrapper, *_, **__: setattr(wrapper, "_plan_info", [])
            requests.plan(wrapper, **planned)
        assert (wrapper.planned_on_device, plans.call_count) == (False, 1)
        assert planned.items() <= plans.call_args.kwargs.items()
        assert [getattr(wrapper, name, None) for name in fields] == before

    @pytest.mark.parametrize(
        ("kind", "planned"),
        [
            (DECODE, {"pos_encoding_mode": "ALIBI"}),
            (PREFILL, {"pos_encoding_mode": "ALIBI"}),
            (MLA, {"use_profiler": True}),
        ],
    )
    def test_in_graph_mode_a_host_plan_keeps_the_first_plans_kernel(self, device, kind, planned):
        requests = three_requests(kind, device)
        wrapper = requests.plan(requests.wrapper())
        with host_plans(kind) as plans:
            plans.side_effect = None
            requests.plan(wrapper, **planned)
        assert plans.call_count == 1
        assert wrapper._backend == "fa2"
        # Some releases choose again at each plan, by this field.
        chooser = "_backend_type" if kind == MLA else "_requested_backend"
        named = requests.wrapper(theirs, backend="fa2")
        assert getattr(wrapper, chooser, None) == getattr(named, chooser, None)
        assert kind != DECODE or wrapper.use_tensor_cores

    def test_mla_takes_its_default_pdl_spelled_out(self, device):
        if "enable_pdl" not in inspect.signature(theirs(MLA).plan).parameters:
            pytest.skip("this release has no such option")
        requests = three_requests(MLA, device, enable_pdl=False)
        wrapper = requests.plan(requests.wrapper())
        assert wrapper.planned_on_device
        requests.check(requests.run(wrapper))

    @pytest.mark.parametrize("whose", [theirs, ours])
    def test_mla_lets_its_arrays_be_reused_after_the_plan(self, device, whose):
        requests = three_requests(MLA, device)
        arrays = [array.clone() for array in requests.arrays]
        wrapper = requests.plan(requests.wrapper(whose, graph=False), arrays)
        for array in *arrays[:2], arrays[3]:
            array.zero_()
        requests.check(requests.run(wrapper))

    @every_kind
    @both_modes
    def test_changed_options_take_effect(self, device, kind, graph):
        requests = three_requests(kind, device)
        wrapper = requests.wrapper(graph=graph)
        other = {"causal": False} if kind == MLA else {"window_left": 20}
        for changes in {}, {"sm_scale": 0.2}, other, {}:
            requests.check(requests.run(requests.plan(wrapper, **changes)), **changes)
            assert wrapper.planned_on_device

    @pytest.mark.parametrize("kind", [DECODE, PREFILL])
    @both_modes
    def test_the_older_names_as_sglang_calls_them(self, device, kind, graph):
        requests = three_requests(kind, device)
        wrapper = requests.wrapper(graph=graph)
        for lengths in [9, 9, 9], [300, 9, 640]:
            requests.arrange(requests.queries, lengths)
            wrapper.begin_forward(*requests.arrays, *requests.shape, **requests.options)
            assert wrapper.planned_on_device
            requests.check(wrapper.run_return_lse(requests.q, requests.pool))
            requests.check(wrapper.forward(requests.q, requests.pool, sm_scale=0.3), sm_scale=0.3)

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    @both_modes
    def test_options_by_position(self, device, graph):
        decode, latent = three_requests(DECODE, device), three_requests(MLA, device)
        wrappers = decode.wrapper(graph=graph), latent.wrapper(graph=graph)
        for _ in range(2):
            wrappers[0].plan(*decode.arrays, *decode.shape, "NONE", 20, None, torch.bfloat16)
            wrappers[1].plan(*latent.arrays, 6, 512, 64, 16, True, 0.05, *[torch.bfloat16] * 2)
        assert all(wrapper.planned_on_device for wrapper in wrappers)
        decode.check(decode.run(wrappers[0]), window_left=20)
        parts = (each.split([512, 64], -1) for each in (latent.q, latent.pool[:, 0, :, 0]))
        latent.check(wrappers[1].run(*next(parts), *next(parts), return_lse=True))

    @both_modes
    def test_fast_decode_plan_may_take_turns_with_ours(self, flashinfer, device, graph):
        requests = three_requests(DECODE, device)
        wrapper = requests.wrapper(graph=graph, buffers=requests.arrays if graph else None)
        for lengths in [300, 9, 640], [5, 600, 7]:
            requests.check(requests.run(requests.plan(wrapper)))
            assert wrapper.planned_on_device
            requests.arrange([1, 1, 1], lengths)
            options = requests.options | {"sm_scale": 0.3}
            flashinfer.decode.fast_decode_plan(
                wrapper, *requests.arrays, *requests.shape, **options
            )
            assert not wrapper.planned_on_device
            requests.check(requests.run(wrapper), sm_scale=0.3)

    @pytest.mark.parametrize("kind", [DECODE, PREFILL])
    @both_modes
    def test_wrappers_may_share_an_int_workspace_as_in_mini_sglang(self, device, kind, graph):
        requests = three_requests(kind, device)
        wrapper = requests.plan(requests.wrapper(graph=graph))
        wrapper._int_workspace_buffer = torch.full_like(wrapper._int_workspace_buffer, 0xA5)
        requests.check(requests.run(requests.plan(wrapper)))

    @pytest.mark.parametrize("kind", [DECODE, PREFILL])
    def test_small_workspaces_are_not_overrun(self, device, kind):
        requests = three_requests(kind, device)
        small = [torch.zeros(256, dtype=torch.uint8, device=device) for _ in range(2)]
        eager, in_graph = (requests.plan(requests.wrapper(graph=graph)) for graph in (False, True))
        for wrapper in eager, in_graph:
            wrapper.reset_workspace_buffer(*small)
        requests.check(requests.run(requests.plan(eager)))
        with pytest.raises(RuntimeError, match="overflow"):
            requests.plan(in_graph)

    @pytest.mark.parametrize(
        ("kind", "bad_call"),
        [
            (DECODE, lambda r, w: r.plan(w, [r.arrays[0][:3], r.arrays[1], r.arrays[2][:2]])),
            (DECODE, lambda r, w: r.plan(w, [r.arrays[0], r.arrays[1].repeat(2), r.arrays[2]])),
            (DECODE, lambda r, w: r.plan(w, q_len_per_req=2)),
            (DECODE, lambda r, w: r.plan(w, q_len_per_req=0)),
            (DECODE, lambda r, w: r.plan(w, no_such_option=1)),
            (DECODE, lambda r, w: r.plan(w, page_size=16)),
            (DECODE, lambda r, w: r.plan(w, q_data_type="float17")),
            (DECODE, lambda r, w: w.plan(*r.arrays)),
            (DECODE, lambda r, w: w.plan(*r.arrays, 7, 2, 64, 16, **r.options)),
            (DECODE, lambda r, w: w.run(r.q.half(), r.pool)),
            (PREFILL, lambda r, w: r.plan(w, [each[:-1] for each in r.arrays])),
            (PREFILL, lambda r, w: r.plan(w, [*r.arrays[:2], r.arrays[2].repeat(2), r.arrays[3]])),
            (PREFILL, lambda r, w: r.plan(w, pos_encoding_mode="SIDEWAYS")),
            (PREFILL, lambda r, w: w.run(r.q.repeat(2, 1, 1), r.pool)),
            (PREFILL, lambda r, w: r.run(w, out=r.q[:2])),
            (MLA, lambda r, w: r.plan(w, [array.long() for array in r.arrays])),
            (MLA, lambda r, w: r.plan(w, [*r.arrays[:2], r.arrays[2].repeat(2), r.arrays[3]])),
            (MLA, lambda r, w: r.plan(w, qo_indptr=r.arrays[0])),
            (MLA, lambda r, w: r.plan(w, sm_scale=None)),
            (MLA, lambda r, w: w.run(query=r.q)),
        ],
    )  # fmt: skip
    def test_bad_arguments_raise_what_flashinfer_raises_and_lose_nothing(
        self, device, kind, bad_call
    ):
        requests, raised = three_requests(kind, device), []
        for whose in theirs, ours:
            wrapper = requests.plan(requests.wrapper(whose))
            with pytest.raises(
                (ValueError, TypeError, KeyError, AttributeError, RuntimeError)
            ) as e:
                bad_call(requests, wrapper)
            raised.append(e.type)
        assert raised[0] is raised[1]
        with host_plans(kind) as plans:
            requests.check(requests.run(requests.plan(wrapper)))
        assert plans.call_count == 0
