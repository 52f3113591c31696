"""The methods and decoders that the workloads run, built without the config system."""

from cale_bench.decoders.base import Decoder
from cale_bench.decoders.context_contrast import CAD, CD, COIECD
from cale_bench.engine.architectures import Shape
from cale_bench.methods.base import Method
from cale_bench.methods.cale import Amplify, Residual
from cale_bench.methods.dco import DCO
from cale_bench.methods.early_exit import EarlyExit

BenchmarkCell = tuple[Method, Decoder]

UNMODIFIED_CELL: BenchmarkCell = Method(), Decoder()
CAD_DECODER = CAD(weight=0.5, edit_contrast=True)
CALE_DECODERS = (
    Decoder(),
    CD(plausibility=0.1, edit_contrast=True),
    CAD_DECODER,
    COIECD(weight=1, ratio=4, edit_contrast=True),
)


def create_amplify_method(layer: int) -> Method:
    return Amplify(layer=layer, alpha=5, site="block", positions="all")


def get_grid_layer(depth: int) -> int:
    """Return the index of the last block in the first three quarters of a model with `depth` blocks."""
    return 3 * depth // 4 - 1


def create_layer_methods(depth: int) -> list[Method]:
    """Return CaLE-A, CaLE-R and Early Exit, all at `get_grid_layer(depth)`."""
    layer = get_grid_layer(depth)
    return [
        create_amplify_method(layer),
        Residual(layer=layer, span=4, positions="all"),
        EarlyExit(layer=layer),
    ]


def create_grid_cells(depth: int) -> list[BenchmarkCell]:
    methods = [Method(), *create_layer_methods(depth)]
    return [(method, decoder) for method in methods for decoder in CALE_DECODERS]


def create_layer_search_cells(depth: int) -> list[BenchmarkCell]:
    """Return the candidates of supervised selection: no method, and CaLE-A at each block except the last."""
    return [UNMODIFIED_CELL, *((create_amplify_method(layer), Decoder()) for layer in range(depth - 1))]


def create_dco_cell(shape: Shape) -> BenchmarkCell:
    method = DCO(
        beta=None,
        tau=None,
        start=None,
        end=None,
        constant=None,
        form="gram",
        std="sample",
        anchor="gain",
        precision="float32",
    )
    return method.resolve_defaults(shape, "nq_swap"), Decoder()
