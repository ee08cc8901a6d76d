"""The suites that also run on the simulated device, and those of their tests that cannot."""

import re

SUITES = [
    f"tests/{name}"
    for name in ("run", "precision", "optim", "scaling", "compact", "memory", "saving", "compat")
]

# Left out of the sample that CI runs, and only of that.
LONG = [
    "tests/compact/test_rounding.py",
    "tests/precision/test_sequence_layers.py::test_a_long_sequence_sums_its_gradients_in_fp32",
    "tests/run/test_failures.py::test_a_detach_that_fails_is_finished_by_another",
    "tests/run/test_failures.py::test_ctrl_c_at_any_call_of_forward_leaves_no_policy_on",
]

# For each reason, the starts of test ids, in which * stands for anything.
LEFT_OUT = {
    "it is about the CPU's own kernels, or its smaller pieces": [
        "*[*wide",
        "precision/test_wide_arithmetic.py",
        "precision/test_activations.py",
        "precision/test_convolutions.py",
        "precision/test_recurrent_rules.py",
        "precision/test_fast_paths.py::test_*attention",
        "compact/test_runs.py::test_nothing_is_ever_held_in_fp32_at_full_size",
        "memory/test_recompute.py::test_forward_mode",  # it counts what the CPU's dropout saves
        "compact/test_gradient_sums.py",
        "run/test_gradient_sums.py::test_no_second_gradient_is_made_at_real_sizes",
    ],
    "it leaves a sum to CUDA's kernel, and the CPU's, which stands in for it, adds in 16 bits": [
        "precision/test_operations.py::test_a_few_keys_get_the_gradients_of_many_queries",
        "precision/test_missed_reads.py::test_a_loss_that_reads_a_weight*a norm's bias",
    ],
    "it measures the host's allocator, which also serves the simulated kernels' temporaries": [
        "precision/test_fast_paths.py::test_a_large_loss_adds_little",
        "precision/test_indexing.py::test_bf16_takes_less_memory_than_fp32",
        "precision/test_peaks.py::test_a_large_reduction",
        "saving/test_streaming.py::test_no_call_holds",
        "memory/test_first_steps.py",
        "memory/test_formulas.py",
        "memory/test_overruns.py",
        "memory/test_stock_checkpoints.py",
        "compat/test_memory.py::test_*budget_holds",
        "compat/test_memory.py::test_models_of_separate_calls",
    ],
    "autograd's device thread may hold the last graph a little longer": [
        "memory/test_recompute.py::test_backward_inside_a_region",
        "run/test_weights.py::test_a_dropped_run_is_freed",
    ],
    "it expects at once what a GPU reports later": [
        "optim/test_other_gradients.py::test_an_auxiliary_loss_that_lacks_the_scale",
        "optim/test_other_gradients.py::test_no_step_that_ruins_a_weight_returns",
        "optim/test_other_gradients.py::test_loaded_moments_that_are_not_finite",
        "precision/test_fp32_parameters.py::test_a_parameter_that_was_not_foreseen",
        "scaling/test_skipped_steps.py::test_a_hopeless_run",
        "scaling/test_late_counts.py",
        "scaling/test_scaler.py::TestSchedule",
        "run/test_gradients.py::test_clipping_scaled_gradients_by_hand_is_warned_about",
    ],
    "it names the CPU, or works on NumPy's memory": [
        "compat/test_lightning_lite.py::test_a_step",
        "compat/test_paddle.py",
        "memory/test_offload.py::test_a_shared_input_moves_once",
        "memory/test_offload.py::test_inputs_leave_the_device",
        "memory/test_recompute.py::test_every_source_of_randomness_is_drawn_once[<lambda>2]",
        "run/test_replaced_forward.py::test_code_around_the_old_method",
        "memory/test_recompute.py::test_an_edit_before_backward_gives*<lambda>2",
        "precision/test_peaks.py::test_probabilities_that_were_edited*<lambda>3",
        "saving/test_faults.py::test_no_flipped_bit",
        "saving/test_slices.py",
        "saving/test_exporting.py::test_from_pretrained",
        "saving/test_exporting.py::test_*adapter",
        "saving/test_exporting.py::test_a_learned_prompt",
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
        "saving/test_exporting.py::test_a_killed_export",
        "compat/test_ranks.py",
    ],
    "its tensors are below the size at which a device starts to save this memory": [
        "precision/test_indexing.py::test_a_region_holds_one_total",
        "precision/test_peaks.py::test_attention_holds_its_probabilities_once",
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
