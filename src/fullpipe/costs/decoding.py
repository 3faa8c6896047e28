"""The size of generation's batches on a device, which the engine and the planner share."""

CPU_CHUNK_SIZE = 256  # the most tokens that a batch prefills on a CPU, and with prompt logprobs on any device
GATHERED_CHUNK_SIZE = 2048  # the most on a GPU without paged kernels, where masks grow with its square
MAX_PREFILL_ROWS = 64  # in a batch
GPU_SAMPLED_LOGITS = 1 << 23  # that a GPU samples from at once
SAMPLING_BYTES_PER_LOGIT = 48  # its sorted copies and its noise
GRAPH_BYTES = 16 << 20  # allowed for the driver's own record of a CUDA graph
_MIN_DECODE_ROWS, _TOKENS_PER_DECODE_ROW = 128, 32  # the limit on a batch's decode rows follows its token budget
_BYTES_PER_CHUNK_TOKEN, _MAX_CHUNK_SIZE = 8 << 20, 16384  # a GPU's token budget follows its memory


def gpu_chunk_size(memory: float, paged: bool) -> int:
    """Returns the token budget for a GPU of so many bytes: 2,048 with 24 GB, 8,192 with 80, and 16,384 with 141."""
    tokens = max(CPU_CHUNK_SIZE, int(memory) // _BYTES_PER_CHUNK_TOKEN)
    return min(1 << (tokens.bit_length() - 1), _MAX_CHUNK_SIZE if paged else GATHERED_CHUNK_SIZE)


def max_decode_rows(chunk_size: int) -> int:
    """Returns the most rows that a batch decodes, which bounds its logits."""
    return max(_MIN_DECODE_ROWS, chunk_size // _TOKENS_PER_DECODE_ROW)


def graph_sizes(max_rows: int) -> list[int]:
    """Returns the batch sizes that get a CUDA graph: 1, 2, 4, 8, 16, 32, 48, 64, 96, 128 and so on to `max_rows`."""
    doublings = [1 << shift for shift in range(max_rows.bit_length())]
    between = [size * 3 // 2 for size in doublings if size >= 32]
    return [*sorted(size for size in doublings + between if size < max_rows), max_rows]
