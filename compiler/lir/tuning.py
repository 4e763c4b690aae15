"""The thresholds and cost models of the passes, fusion and code generation."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """The numbers by which the compiler chooses among correct ways to compute a program.

    Some decide the order of a sum, so they are part of a target's promise of the same bits. A name
    ends in its unit. A "cost" is in vector instructions for each element, the sum of the ops'
    `weight`; "cycles" are the estimate of `LoopNest.cycles`.
    """

    # The machine. The caches are the least that any supported core has to itself.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    cache_line_bytes: int = 64
    aliasing_stride_bytes: int = 256  # rows a multiple of this apart compete for few cache sets
    max_cached_bytes: int = 2 << 20  # a larger array is taken to come from main memory
    elements_per_cycle: int = 16  # of one vector instruction, in estimates of time
    min_parallel_cycles: int = 30_000  # less work does not repay waking a thread
    enough_thread_blocks: int = 8  # more independent parts hardly improve the threads' balance

    # passes/simplify, collectives, sparsity and while_loops.
    max_folded_elements: int = 1024  # a larger constant costs more to store than to compute
    max_combined_collectives: int = 256  # bounds the tables of one call
    max_unrolled_trips: int = 16  # this and the next bound the compile time that unrolling adds
    max_unrolled_instructions: int = 1000
    max_unrolled_inner_instructions: int = 400  # of a loop over small arrays, within another
    max_unrolled_dynamic_trips: int = 4  # of one whose updates would keep their run-time indices
    max_forwarded_trips: int = 4  # between a row's store and a load that is served from the state
    small_loop_value_elements: int = 16  # cheap enough to recompute when unrolled, or to hoist
    min_sparse_ratio: int = 16  # of an array's elements to those of a sparse update
    min_sparse_bytes: int = 1024  # a smaller array is as quick to compute whole
    max_sparse_updates: int = 8  # of one sparse value, whose code grows with their square
    max_selected_updates: int = 64  # that are searched for the array that two choices share
    masked_tile_step_rows: int = 12  # a tile of a masked dot has about half of a group's rows,
    max_masked_tile_rows: int = 192  # in whole register tiles
    min_masked_tile_products: int = 1 << 16  # to repay the trip of a loop
    min_partial_sort_ratio: int = 8  # of a sorted row's length to the end of it that is read
    min_dead_fill_bytes: int = 1024  # a smaller fill costs less than proving it dead

    # passes/loops/recurrences and distribution.
    max_batched_elements: int = 64  # of one trip's value; a larger one fills vectors by itself
    min_strip_trips: int = 48  # fewer do not repay starting each stage
    stage_cycles: float = 1.5  # for each trip: a stage's share of its calls and loop exits
    min_distribution_speedup: float = 1.15  # as estimated; less does not repay the compile time

    # passes/loops/components and scalarization.
    max_short_axis_elements: int = 16  # a longer axis fills a vector
    max_components: int = 64  # of one array, as of the terms of a 4 x 4 product
    max_component_instructions: int = 1000  # of a loop's body; bounds the compile time

    # passes/loops/slp.
    min_packed_function_cost: int = 14  # of a function whose work outweighs moving between lanes
    min_packing_gain_cost: int = 32  # of the calls saved, to repay the latency of those moves
    max_packed_depth: int = 8  # of the operations before a function that join its vector

    # passes/reductions.
    max_unrolled_reduce_elements: int = 9  # a 3 x 3 window is faster without a loop
    max_unrolled_row_elements: int = 4  # along the last axis, where unrolling makes loads strided
    reduce_part_elements: int = 8192  # what one part of a split reduce reads, to stay in L1
    min_reduce_part_rows: int = 16  # so that a part reads far more than it writes
    max_gemv_part_rows: int = 64  # of a matrix times a vector; other sums share smaller blocks
    min_reduce_parts: int = 4  # fewer do not repay the second reduce
    min_parts_for_accuracy: int = 128  # if the leading axes already serve the threads
    min_strided_row_elements: int = 256  # walking down columns this far apart misses the cache
    ordered_reduce_segments: int = 16  # of a reduce that must go in order: one for each lane

    # passes/dots. A smaller product than the first three would waste its register tile.
    min_matmul_side_elements: int = 3
    min_matmul_depth_elements: int = 5
    min_matmul_products: int = 1024
    min_shallow_elements: int = 1 << 17  # of a stored result, to be tiled however shallow it is,
    min_shallow_side_elements: int = 64  # and its shorter side
    min_gemv_elements: int = 1 << 15  # of a matrix times a vector, to stream it if it is narrow
    min_gemv_columns: int = 16  # fewer leave threads idle unless their sums are split
    min_split_k_elements: int = 8192  # a deeper sum is split, for accuracy and for threads,
    min_split_k_ratio: int = 8  # if it is also this many times the result's shorter side
    min_split_k_part_elements: int = 512  # shallower parts spend too long on their results
    max_split_k_parts: int = 16  # each has a copy of the result
    max_matmul_depth_elements: int = 1 << 16  # of floats: rounding error grows with the blocks
    min_tile_width_vectors: float = 1.3  # a tile one vector wide waits for its loads
    pack_transposed_cycles: int = 3  # for each vector packed by square tiles; a plain copy takes 1
    pack_scalar_cycles: int = 16  # for each vector packed lane by lane
    pack_streamed_cycles: int = 2  # more for either, from beyond the cache
    result_transpose_cycles: int = 12  # for each vector; it also keeps the epilogue from fusing
    far_transpose_cycles: int = 40  # more, if the result is beyond the cache
    min_symmetric_product_vectors: int = 1 << 16  # of `x @ x.T`, to repay compiling a second kernel
    mirror_cost: int = 6  # of copying an element across the diagonal, in multiply-adds of vectors
    max_prepacked_bytes: int = 32 << 20  # of a loop's invariant, of which a packed copy is kept
    min_aligned_features: int = 8  # of a convolution's result, to repay a copy of its input

    # matmul_tiling and codegen/matmul.
    min_matmul_block_rows: int = 16  # so that the right operand is reused enough
    min_packing_rows: int = 128  # of a matrix, to repay a packed copy or a block of part of it
    min_repacking_rows: int = 128  # of a thread's part, which packs the right operand again
    narrow_tile_rows: int = 8  # of a tile one vector wide: two FMA units, four sums in flight each
    max_block_depth_bytes: int = 2048  # of a row of the left operand, so a tile's rows stay in L1
    max_dense_stride_bytes: int = 256  # a panel with rows this close needs no packing
    max_prefetched_rows: int = 16  # of an unpacked panel, that the hardware follows at once
    min_block_panels: int = 4  # to reuse the left operand's rows
    enough_column_blocks: int = 4  # for threads, when the right operand is not cached
    enough_matmul_trips: int = 384  # for threads, before the rows are split too
    packed_strip_tiles: int = 8  # of a transposed left operand, packed at once to use whole lines
    prefetch_distance_rows: int = 8  # when packing; the hardware does not prefetch across pages

    # passes/networks/winograd. Costs are in multiply-adds, for each element of a transform.
    min_winograd_channels: int = 16  # fewer are raw data, whose scales differ, and gain little
    min_winograd_products: int = 1 << 24  # fewer do not repay compiling the transforms
    min_winograd_gain: float = 1.15
    min_dilated_winograd_gain: float = 1.1  # more, to repay copying the images by phase
    native_bf16_gain: float = 2.3  # of a direct sum by the target's dot products, over one in f32
    winograd_tile_cost: int = 350  # of a tile of an image, with its checks
    winograd_kernel_cost: int = 220
    integer_winograd_tile_cost: int = 300  # of a tile or a kernel, in 16-bit multiply-adds
    min_integer_winograd_products: int = 1 << 27  # to repay compiling its many kernels
    winograd_block_tiles: int = 36  # that meet each panel of the transformed kernel
    winograd_block_bytes: int = 128 << 10  # of their transforms, unless that is under half as many
    winograd_depth_elements: int = 128  # of a product with a kernel transformed beforehand
    winograd_panel_channels: int = 32  # the side of the part of a kernel that a block transforms
    winograd_gradient_channels: int = 128  # the side of a block of a kernel's gradient
    winograd_gradient_tiles: int = 64  # the depth of its products
    winograd_part_tiles: int = 400  # that one thread sums into such a block

    # passes/networks/channels_last.
    min_last_channels: int = 16  # fewer do not fill the vectors along them

    # passes/networks/attention.
    min_attention_keys: int = 48  # this and the next: a smaller one stays in the cache anyway
    min_attention_scores: int = 1 << 16
    min_attention_depth_elements: int = 8  # of a head
    max_attention_depth_elements: int = 256  # deeper scores are cheaper to store than to recompute
    min_recomputed_keys: int = 1024  # a gradient with fewer, and no mask, is faster stored
    max_generated_mask_cost: int = 12  # of a mask that each head computes for itself
    max_repeated_share: float = 0.2  # of the queries, that the last block computes again
    attention_vectors: int = 4  # of queries in a block, which hides the latency of `exp`

    # matmul_tiling and codegen/gemv: products of so few rows that they wait for memory.
    max_streamed_rows: int = 16  # with more, packing the right operand repays itself
    reorders_few_rows: bool = False  # whether their floats may be summed in any fast order
    memory_streams: int = 4  # runs of rising addresses that together get all of a core's bandwidth
    min_stream_bytes: int = 8 << 10  # of a row, for the hardware to prefetch it well
    max_streamed_tile_vectors: int = 8  # enough sums in flight for one row
    dequantized_trip_vectors: int = 16  # multiplied in one trip, to share scales and addresses
    narrow_band_rows: int = 16  # of bytes or nibbles, which share each load of sums and scales
    streamed_block_bytes: int = 128 << 10  # of the sums that a band adds to, to stay in L2
    prefetch_distance_bytes: int = 768  # along a stream

    # passes/dots/operands.
    max_widening_cost: int = 32  # of the expression that dequantizes an operand
    max_widening_period: int = 8  # the most elements that are unpacked from one

    # ops/indexing/scattering.
    scattered_elements_per_part: int = 16  # of a window, to repay one more pass over the indices
    scatter_vector_cycles: int = 8  # to update a vector at a random place

    # fusion/materialization.
    max_expression_cost: int = 600  # beyond it registers spill, and LLVM's time grows fast
    max_expression_depth: int = 150  # Python's stack: emitting an expression recurses this deep
    max_expression_edges: int = 12  # pads and the like, as the body is copied for each cut
    max_recomputed_cost: int = 2  # of a value with several readers: no dearer than loading it
    max_generated_cost: int = 8  # the same, if it loads far less than it yields
    max_custom_operand_cost: int = 16  # inlined into a custom kernel, whose loops hide no latency
    max_inlined_operands: int = 4  # of a concatenate, whose elements are chosen among them all
    min_hazard_elements: int = 256  # a smaller value is not worth a kernel of its own
    min_vector_run_elements: int = 8  # with this many in order, only the outer loops suffer

    # fusion/fuse and kernels.
    max_kernel_nests: int = 10  # this and the next two bound the size of one function
    max_kernel_cost: int = 1200
    max_nest_members: int = 48
    max_nest_streams: int = 20  # arrays walked together, each needing a register and a prefetcher
    small_nest_elements: int = 64  # too few for the number of streams to matter
    max_fusion_size_ratio: int = 64  # a large nest gains nothing from a far smaller producer
    block_bytes: int = 96 << 10  # touched by one block of a kernel's rows, to stay well within L2
    max_thread_blocks: int = 16  # more only add overhead
    max_fusion_candidates: int = 3  # this and the next two keep compile time linear
    max_searched_groups: int = 400
    max_searched_block_counts: int = 4096

    # memory.
    max_copied_state_bytes: int = 256  # of a loop's state, or it rotates; covers any on the stack
    min_bytes_in_result: int = 4096  # of a result that holds temporaries: `abi.MIN_ALIGNED_BYTES`

    # memory/buckets.
    min_bucket_bytes: int = 256 << 10  # 2 ms at 1 Gbit/s, against the 0.3 ms that a bucket costs
    min_bucket_bytes_per_member: int = 16 << 10  # or a large group's messages would be tiny
    max_buckets: int = 16  # of one all-reduce, besides the first; each has a plan of its own
    min_overlapped_cycles: int = 200_000  # less work does not repay a change of threads

    # codegen/access_analysis, and the axes of codegen/vectorizer.
    max_unrolled_edge_trips: int = 4  # of an axis cut at every step, to resolve an irregular edge
    min_type_share: float = 0.1  # of a body's values, for their type to decide its lanes
    max_cut_cost: int = 1500  # of all the copies of a body that cuts make; bounds compile time
    min_aligned_vectors: int = 12  # of a piece between cuts, to repay a step that aligns its stores
    max_axis_splits: int = 6  # each analyses the nest again

    # codegen/vectorizer: the cost of a vector's access, where a contiguous one costs 1.
    max_shuffled_stride: int = 4  # beyond it, whole vectors hold too few of the wanted elements
    broadcast_load_cost: float = 0.25  # mostly hoisted
    transposed_load_cost: int = 4  # a load and its share of a square tile's shuffles
    strided_lane_cost: int = 2  # for each lane: a scalar access and an insert
    gathered_lane_cost: int = 3  # the same, with an index to extract
    uncut_lane_cost: int = 4  # for each lane, where an edge's test and clamp stay in the loop
    horizontal_lane_cost: int = 8  # for each lane, to combine partial totals at the end

    # codegen/vectorizer: transposing, unrolling and banding.
    max_unrolled_lanes: int = 16  # with more, copies of the body no longer fit the registers
    max_transposed_tile_cost: int = 16  # of a body that is copied once for each lane
    min_transposed_tiles: int = 16  # fewer do not repay those copies
    max_transposed_copy_bytes: int = 128 << 10  # of an input, so that the copy stays in L2
    min_transposed_copy_reads: int = 32  # of each element, to repay the copy
    min_unrolled_cycles: int = 100  # of a nest; a shorter one does not repay the compile time
    min_heavy_cost: int = 100  # of a body, such as a random generator's, that is slow to compile
    min_unrolled_heavy_elements: int = 2048  # and so needs this many elements to repay a copy
    cost_per_strided_access: int = 64  # the arithmetic that outweighs one, so that unrolling helps
    max_light_cost: int = 6  # of a body whose loop overhead repays four vectors a trip
    max_light_reduce_cost: int = 24  # the same for a reduction, which waits for its own totals
    min_long_nest_cycles: int = 500_000  # repays four vectors a trip for a heavy body too,
    min_chain_cost: int = 8  # if this much arithmetic for each array makes latency its limit
    max_streamed_cost: int = 12  # of a body that waits for memory
    min_streamed_cycles: int = 5000  # of a nest that is long enough to wait for memory
    jammed_rows: int = 4  # reduced side by side: memory delivers less to 1 stream, or to 16
    band_rows: int = 8  # of a column sum, for the same reason
    min_banded_stride_bytes: int = 1024  # nearer rows are prefetched well without bands

    # codegen/kernel and control.
    max_stack_array_bytes: int = 256  # small enough for LLVM to keep in registers
    max_direct_thunks: int = 4  # of a program that is one function; more may share their kernels
    max_scalar_loop_thunks: int = 200  # of a `while` whose kernels are inlined; bounds its code
    max_scalar_loop_elements: int = 256  # of each of those kernels; larger ones hide a call's cost
    max_unrolled_nest_trips: int = 8  # of a loop in those kernels, so that its indices are constant
    max_unrolled_loop_cost: int = 2500  # of all their elements, if they are to be unrolled
    min_span_cycles: int = 4000  # of a timeline's span, so that an event's 40 cost about 1%
    kernel_call_cycles: int = 20
    copied_bytes_per_cycle: int = 16

    # lir/function.
    min_module_part_characters: int = 24 << 10  # of LLVM text, to repay a thread and an object file
    min_cold_part_characters: int = 4 << 10  # of one function, to repay a quicker back end


DEFAULT_TUNING = Tuning()
