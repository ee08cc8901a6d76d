"""The suites that also run on the simulated device, and those of their tests that cannot."""

import re

SUITES = [
    f"tests/{name}"
    for name in ("run", "precision", "optim", "scaling", "compact", "memory", "saving", "compat")
]

# For each reason, the starts of test ids, in which * stands for anything. A test that fails on the
# device through halfstep's fault does not belong here.
LEFT_OUT = {
    "it is about the CPU's own kernels, or its smaller pieces": [
        "*[*wide",
        "precision/test_wide_arithmetic.py",
        "precision/test_fast_paths.py::test_*attention",
        "compact/test_runs.py::test_nothing_is_ever_held_in_fp32_at_full_size",
        "run/test_gradient_sums.py::test_no_second_gradient_is_made_at_real_sizes",
    ],
    "it expects at once what a GPU reports later, which tests/gpu checks": [
        "scaling/test_late_counts.py",
        "scaling/test_scaler.py::TestSchedule",
        "run/test_gradients.py::test_clipping_scaled_gradients_by_hand_is_warned_about",
        "memory/test_recompute.py::test_edits_that_leave_sums_alone_are_caught",
    ],
    "it names the CPU, or works on NumPy's memory": [
        "compat/test_lightning_lite.py::test_a_step",
        "compat/test_paddle.py",
        "memory/test_offload.py::test_a_shared_input_moves_once",
        "memory/test_offload.py::test_inputs_leave_the_device",
        "saving/test_faults.py::test_no_flipped_bit",
    ],
    "its sample file holds the CPU's tensors or random numbers": [
        "compact/test_runs.py::test_the_first_compact_format_still_loads",
        "memory/test_recompute.py::test_a_pickle_from_the_first_release_still_opens",
        "saving/test_resuming.py::test_a_file_of_format_version_1",
    ],
    "it patches the `torch` of its file, which is a proxy here": [
        "compat/test_casts.py::test_registrations_apply_once",
    ],
    "compiled kernels, nested tensors, DDP and other processes are not simulated": [
        "run/test_compiled.py",
        "precision/test_sequence_layers.py::test_transformer_in_training_and_evaluation",
        "run/test_communication_hooks.py",
        "saving/test_other_processes.py",
        "compat/test_ranks.py",
    ],
}


def why_left_out(test_id):
    test_id = test_id.removeprefix("tests/")
    if test_id.startswith("gpu/"):
        return None
    for reason, patterns in LEFT_OUT.items():
        if any(re.match(re.escape(each).replace(r"\*", ".*"), test_id) for each in patterns):
            return reason
    return None
