from typing import Any, Protocol, TypedDict

version: str
build: str
ERROR_UNSUPPORTED: int
ERROR_MEMORY: int
DEFAULT_RERECORD_LIMIT: int
EMULATOR: int  # in place of a GPU's ordinal
MAX_RANK: int
OUTPUT_FRESH: int
OUTPUT_INPUT: int
OUTPUT_VIEW_OF_OUTPUT: int
DATA_HEADER: str  # of the file that `gcd-run --data` reads
DEPARTURES: list[str]  # the reasons for going through AOTAutograd
DTYPES: list[tuple[str, str]]  # PyTorch's name and the text form's, numbered from 1

class Error(Exception):
    # The message, the code, the position of the call at fault or -1, and whether a step had run.
    args: tuple[str, int, int, bool]

class Summary(TypedDict):
    key: str
    target: str
    outcome: str  # "misses", "hits" or "joined"
    request_seconds: float
    load_seconds: float
    kernels: int  # steps of each kind
    products: int
    library: int
    mutated: list[int]
    opaque: list[tuple[int, str]]  # each step's call and reason
    # Forward's, but for the saved ones: kind, requires_grad, and the input to copy it to or -1.
    outputs: list[tuple[int, bool, int]]
    # Each pass and subsystem: its applications, and the pass and call of the first one skipped.
    passes: list[tuple[str, int, str, int]]
    times: str  # of the alternatives, under tuning

class Inspection(TypedDict):
    stages: list[tuple[str, float]]  # with their seconds
    # Whether it is backward's, its name, its calls, and why it is not fused with what it follows.
    work: list[tuple[bool, str, list[int], str]]

# A pass or a subsystem, and the first of its applications to leave out.
Skips = tuple[tuple[str, int], ...]

# `library` is the path of PyTorch's library for that device.
def open_device(ordinal: int, library: str, /) -> object: ...

# Without a device the program is compiled for `target`, and cannot run. With skips, even none, it
# is a trial, and leaves nothing in the cache.
def compile(
    device: object | None, text: str, target: str, nvrtc_dir: str | None, skips: Skips = ..., /
) -> tuple[object, Summary]: ...
def inspect(device: object, text: str, target: str, nvrtc_dir: str | None, /) -> Inspection: ...

# As compile(), but it does not wait for kernels. The program cannot run until it has adopted one
# that compile() has made of the same text without a device, which is then spent. To adopt
# again does nothing.
def plan(
    device: object, text: str, target: str, nvrtc_dir: str | None, /
) -> tuple[object, Summary]: ...
def adopt(planned: object, compiled: object, device: object, /) -> None: ...

# What a directory keeps of a graph for one target, compiled to run without PyTorch.
def export_kernels(text: str, target: str, nvrtc_dir: str | None, /) -> bytes: ...

class Caller(Protocol):
    def step(self, position: int, capsules: list[Any], sizes: list[int], /) -> list[Any]: ...
    def bind(self, position: int, capsules: list[Any], sizes: list[int], /) -> object: ...
    def reserve(self, size: int, /) -> object: ...
    def weights(self) -> tuple[int, int]: ...

# A choice of None is left to GCD_CUDAGRAPHS.
def new_replayer(device: object, choice: bool | None, limit: int, /) -> object: ...
def replay_counts() -> dict[str, float]: ...

# An input is a tensor or an integer. An output is one of those, None, or an alias: (kind, origin,
# sizes, strides, offset). If the replayer gives up in this call, its reason follows the outputs,
# and the position of the input at fault or -1.
#
# Without a tape it runs forward. If there is a backward, the outputs end in the saved values and
# then a tape. None stands for a value on the tape, which takes tensors only if `may_take`.
#
# With a tape it runs backward, and empties `inputs`: the saved values, and then each incoming
# gradient or None. If `may_take` it empties the tape too.
def run(
    program: object,
    inputs: list[Any],
    tape: object | None,
    may_take: bool,
    caller: Caller,
    replayer: object,
    is_static: bytes,
    library_settings: int,
    /,
) -> tuple[list[Any], str | None, int]: ...
def ops(nvrtc_dir: str | None, /) -> str: ...
def count(reason: str, nvrtc_dir: str | None, /) -> None: ...
def count_restore(microseconds_saved: int, nvrtc_dir: str | None, /) -> None: ...

# Makes the folder of this user's saved frames, and gives it with the most bytes that it may hold.
def frames_dir() -> tuple[str, int]: ...
