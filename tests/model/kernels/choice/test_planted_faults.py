"""The start-up comparison fails a kernel that leaves work undone, in every operation that there is."""

import inspect
import itertools
from dataclasses import replace

import pytest
import torch

from eagle3_mla.model.kernels import attention
from eagle3_mla.model.kernels.choice.chooser import choose, use_kernels
from eagle3_mla.model.kernels.choice.comparison import compare, run_trials
from eagle3_mla.model.kernels.choice.operation import TRIAL_ROWS, TRITON
from eagle3_mla.model.kernels.mergeable_attention import CpuFlashKernel, MatmulKernel
from eagle3_mla.model.ttt.kernel_choice import PYTORCH_ATTENTION
from tests.fixtures.kernel_comparison import DEVICE, assert_close, kernel_test
from tests.fixtures.kernel_faults import FAULTS, every_operation, small_case, with_a_tile_of

OPERATIONS = every_operation()
ROWS = 24
# Rows so wide that a tile is lost in them, as at a real model's widths.
WIDE = {"width": 1024, "inputs": 1024, "channels": 1024, "columns": 1024, "latent": 1024}


def each(operations):
    return pytest.mark.parametrize("operation", operations, ids=lambda operation: operation.name)


def wide_case(operation):
    return small_case(operation, **({} if operation.name == "delta rule" else WIDE))


def verdict_on(case, version, rows=ROWS):
    operation = replace(case.operation, candidates={"planted": lambda: version})
    return run_trials(replace(case, operation=operation), ["planted"], rows)["planted"]


def with_spoilt_results(case):
    """Return the case with versions that are functions of the plain version's results."""

    def trial(draw, **widths):
        run = case.operation.trial(draw, **widths)
        return lambda spoil: spoil(list(run(case.operation.plain)))

    return replace(case, operation=replace(case.operation, plain=lambda results: results, trial=trial))


def spoiling(index, fault):
    return lambda results: [fault(one) if place == index else one for place, one in enumerate(results)]


def pytorch_kernel(setting="auto"):
    with use_kernels(setting):
        return choose(PYTORCH_ATTENTION, torch.empty(0, dtype=torch.bfloat16), key=32, value=32)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr("eagle3_mla.model.kernels.choice.comparison._seconds", lambda work, device: 1.0)


def test_operations_are_found_in_every_folder():
    names = {operation.name for operation in OPERATIONS}
    assert {
        "dequantization",
        "decoding MLA",
        "SiTU",
        "block convolution",
        "TTT attention",
        "block attention",
    } < names


@each(OPERATIONS)
def test_each_result_and_gradient_must_be_written_whole(operation):
    case = with_spoilt_results(wide_case(operation))
    results = case.trial(ROWS)(case.operation.plain)
    assert verdict_on(case, case.operation.plain).kind == "agrees"
    for (index, right), (name, fault) in itertools.product(enumerate(results), FAULTS.items()):
        if "zeros" in name and right.numel() < 16 and ((right == 0) | (right == 1)).all():
            continue  # a loss's few hits may all be zero
        verdict = verdict_on(case, spoiling(index, fault))
        assert verdict.kind == "differs", (index, name, verdict)
        assert verdict.detail.startswith(f"result {index + 1} of")
        # It must not depend on what the memory happened to hold.
        assert "never written" in verdict.detail or "zeros" in name or not right.is_floating_point()


@each(OPERATIONS)
def test_memory_that_a_library_allocates_never_holds_the_right_answer(operation):
    """The kernel writes nothing, and its allocator has the luck to return any results of an earlier call."""
    case = with_spoilt_results(small_case(operation))
    freed = [case.trial(ROWS)(case.operation.plain)]

    def remembering(results):
        freed.append(results)
        return results

    def luckiest(right):
        return next((old for old in freed if all(map(torch.equal, old, right))), freed[-1])

    candidates = {"right": lambda: remembering, "lucky": lambda: luckiest}
    case = replace(case, operation=replace(case.operation, plain=remembering, candidates=candidates))
    for _ in range(2):
        verdicts = compare(case, ["right", "lucky"], ROWS)
        assert [verdict.kind for verdict in verdicts.values()] == ["agrees", "agrees", "differs"]


def updated_arguments(case):
    """Return the places of the arguments that the plain version changes and the trial then reads."""
    places = []

    def watching(*arguments, **options):
        before = {i: one.clone() for i, one in enumerate(arguments) if torch.is_tensor(one)}
        result = case.operation.plain(*arguments, **options)
        places.extend(i for i, one in before.items() if not torch.equal(one.float(), arguments[i].float()))
        return result

    if inspect.isfunction(case.operation.plain):
        case.trial(ROWS)(watching)
    return places


@each(OPERATIONS)
def test_an_update_in_place_must_reach_every_tile(operation):
    case = wide_case(operation)
    places = updated_arguments(case)
    assert places or operation.name not in ("Muon", "scaled add", "weight gradient", "caching latents")
    for place, whole in itertools.product(places, (True, False)):

        def faulty(*arguments, place=place, whole=whole):
            before = arguments[place].clone()
            result = operation.plain(*arguments)
            arguments[place].copy_(before if whole else with_a_tile_of(before, arguments[place]))
            return result

        assert verdict_on(case, faulty).kind == "differs", (place, whole)


def test_a_kernel_cannot_pass_by_changing_the_inputs_of_its_reference():
    def erasing(q, k, v, *others):
        return v.zero_()

    assert verdict_on(small_case(attention.PACKED_ATTENTION), erasing).kind == "differs"


def test_a_tile_of_keys_that_is_skipped_in_long_samples_alone_is_found_by_their_case():
    def skipping(q, k, v, scale, lengths, ranges):
        out = attention.PACKED_ATTENTION.plain(q, k, v, scale, lengths, ranges)
        if lengths[-1] > 2048:  # the last 256 rows miss 64 keys
            keys = torch.arange(len(k) - lengths[-1], len(k))
            keys = torch.cat([keys[:2048], keys[2048 + 64 :]])
            out[-256:] = attention.attention_after_prefix(q[-256:], k[keys], v[keys], scale)
        return out

    cases = [small_case(attention.PACKED_ATTENTION, long=long) for long in (0, 4096)]
    assert [verdict_on(case, skipping, TRIAL_ROWS).kind for case in cases] == ["agrees", "differs"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("method", "index"), [("forward", 0), ("forward", 1), ("backward", 0), ("backward", 1), ("backward", 2)]
)
def test_one_of_pytorchs_attention_kernels_that_leaves_work_undone_is_replaced(
    monkeypatch, capsys, method, index, fault
):
    real = getattr(CpuFlashKernel, method)
    spoil = spoiling(index, FAULTS[fault])
    monkeypatch.setattr(CpuFlashKernel, method, lambda *arguments: spoil(real(*arguments)))
    kernel = pytorch_kernel()
    assert isinstance(kernel, MatmulKernel)
    assert (
        "cpu_flash kernel for PyTorch's attention (bfloat16, key 32, value 32) differs"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize("setting", ["auto", "torch"])
def test_one_of_pytorchs_attention_kernels_runs_unless_it_computes_something_else(
    monkeypatch, capsys, setting
):
    assert isinstance(pytorch_kernel(setting), CpuFlashKernel)
    assert capsys.readouterr() == ("", "")
    real = CpuFlashKernel.forward
    monkeypatch.setattr(
        CpuFlashKernel, "forward", lambda self, q, k, v, _, scale: real(self, q, k, v, False, scale)
    )
    assert isinstance(pytorch_kernel(setting), MatmulKernel)
    assert "A slower one takes over" in capsys.readouterr().err


def test_a_comparison_in_the_middle_of_a_pass_changes_no_gradient():
    def gradient(between):
        generator = torch.Generator().manual_seed(0)
        weight = torch.randn(8, 8, generator=generator, requires_grad=True)
        first, second = torch.randn(2, 8, 8, generator=generator)
        with torch.autocast("cpu", torch.bfloat16):
            total = first @ weight
            between()
            total = total + second @ weight
        return torch.autograd.grad(total.sum(), weight)[0]

    assert torch.equal(gradient(pytorch_kernel), gradient(lambda: None))


def test_one_of_pytorchs_attention_kernels_cannot_pass_on_the_answers_of_an_earlier_check(monkeypatch):
    real, answers = CpuFlashKernel.forward, []

    def remembering(*arguments):
        answers.append(real(*arguments))
        return answers[-1]

    def chosen(forward):
        monkeypatch.setattr(CpuFlashKernel, "forward", forward)
        return type(pytorch_kernel())

    assert [chosen(remembering), chosen(lambda *_: answers.pop(0))] == [CpuFlashKernel, MatmulKernel]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_tests_own_measure_finds_each_fault_too(fault):
    right = torch.randn(300, 4096, generator=torch.Generator().manual_seed(0))
    assert_close([right.bfloat16()], [right], 2e-2)
    with pytest.raises(AssertionError):
        assert_close([FAULTS[fault](right)], [right], 2e-2)


@pytest.mark.slow
@kernel_test[0]
@kernel_test[1]
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each([operation for operation in OPERATIONS if TRITON in operation.candidates])
def test_each_of_our_real_kernels_fails_if_it_is_not_launched_or_lacks_a_program(operation):
    from eagle3_mla.model.kernels.triton.launch import intercepted

    case = replace(small_case(operation, steps=1), device=DEVICE)
    if (
        DEVICE.type == "cpu" and operation.name == "dequantization"
    ):  # the interpreter cannot round to bfloat16
        case = replace(case, dtype=torch.float32)
    kernels = {}

    def verdict(faulty=None, shrink=None):
        def launch(call):
            kernels[call.kernel] = True
            grid = shrink(call.grid) if call.kernel is faulty else call.grid
            if all(grid):
                replace(call, grid=grid).run()

        with intercepted(launch):
            return run_trials(case, [TRITON], ROWS)[TRITON]

    assert (found := verdict()).kind == "agrees", found
    assert kernels
    for kernel, shrink in itertools.product(kernels, (lambda _: (0,), lambda grid: (grid[0] - 1, *grid[1:]))):
        assert (found := verdict(kernel, shrink)).kind == "differs", (kernel, found)
