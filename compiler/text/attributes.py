"""The attributes in XLA's text that no op record declares."""

from collections.abc import Mapping

# They only guide XLA's own passes, or allow an accuracy that replica's code exceeds or states.
WITHOUT_EFFECT = frozenset(
    {
        # Of any instruction.
        *("backend_config", "control-predecessors", "frontend_attributes", "metadata"),
        *("origin", "original_value", "outer_dimension_partitions", "sharding", "statistics"),
        # Of arithmetic.
        *("algorithm", "convolution_kind", "operand_precision", "result_accuracy"),
        # Of buffers and layouts.
        *("constrain_layout", "cross_program_prefetch_index", "inferred_dimension"),
        *("output_to_operand_aliasing", "parameter_replication"),
        # Of calls.
        *("async_execution_thread", "async_group_id", "is_composite", "schedule"),
    }
)

# Those that have no effect on one opcode, though they have on others.
WITHOUT_EFFECT_ON = frozenset(
    {
        ("async-done", "calls"),
        ("async-update", "calls"),
        ("custom-call", "literal"),
        ("custom-call", "to_apply"),  # the comparator of TopK
        ("topk", "is_stable"),  # it always is
    }
)

# By opcode, key and value: what newer releases write, as the key and value that a record declares.
RESPELLED: Mapping[tuple[str, str, str], tuple[str, str | None]] = {
    ("compare", "order", "TOTAL"): ("type", "TOTALORDER"),
    ("compare", "order", "PARTIAL"): ("type", None),
}
