"""Loads each figure's YAML file, and combines its defaults with the command's overrides."""

from dataclasses import dataclass

from cale_bench.config.cells import CellResolver
from cale_bench.config.composer import Composer
from cale_bench.config.instantiate import ComponentNode
from cale_bench.config.interpolation import Node
from cale_bench.config.keys import Overrides, get_group, get_setting_key
from cale_bench.config.overrides import format_sweep
from cale_bench.config.validation import describe_origin, list_setting_keys
from cale_bench.figures.base import Figure
from cale_bench.store.run import split_cell_name
from cale_bench.utils.errors import BenchError

# A GROUP.KEY override of these groups applies only to the figures whose components have KEY.
ROUTED_GROUPS = ("dataset", "method", "decoder")


@dataclass(frozen=True)
class FigureSpec:
    """One figure with all its settings."""

    name: str
    figure: Figure
    figure_keys: set[str]  # its `figure.KEY` settings
    accepted_keys: set[str]  # the keys that a command may set for it
    user_definition: Node | None  # the YAML content of a user's figure, and None for a built-in one
    run_overrides: list[Overrides]  # the overrides of each run that it needs
    cell_names: list[str]  # if not empty, only these cells and the baseline are run


def load_figure_specs(composer: Composer) -> list[FigureSpec]:
    """Load each figure that `figure=` names. Raise BenchError if an override applies to none of them."""
    overrides = {key: text for key, text in composer.overrides.items() if key != "figure"}
    names = list(map(str, composer.list_names("figure", composer.overrides)))
    specs = [_load_figure_spec(composer, name, overrides) for name in names]
    accepted_keys = {key for spec in specs for key in spec.accepted_keys}
    for key in overrides:
        if get_setting_key(key) not in accepted_keys:
            message = _format_unknown_key_message(f"figure={','.join(names)}", key, accepted_keys)
            raise BenchError(f"{message}{describe_origin(composer, key)}")
    return specs


def _load_figure_spec(composer: Composer, name: str, overrides: Overrides) -> FigureSpec:
    node = composer.get_output_node("figure", name)
    component, defaults = _split_figure_node(name, node)
    figure_keys = list_setting_keys([component])
    fixed_keys = _get_figure_type(component).fixed_keys
    applied_overrides = {
        key: text for key, text in overrides.items() if key not in fixed_keys and get_group(key) != "figure"
    }

    cell_names = [item.strip() for item in defaults.pop("cells", "").split(",") if item.strip()]
    if applied_overrides.keys() & {"method", "decoder"}:  # they replace `cells:` with an ordinary grid
        cell_names = []
    defaults |= _get_cell_selection(cell_names)
    figure = _instantiate_figure(composer, component, overrides, defaults | applied_overrides)

    accepted_keys = figure_keys | {get_setting_key(key) for key in applied_overrides if not _is_routed(key)}
    run_overrides = []
    for settings in figure.get_run_overrides(defaults | applied_overrides):
        routed_keys = _list_routed_keys(composer, settings)
        accepted_keys |= routed_keys
        run_overrides.append(
            {
                key: text
                for key, text in settings.items()
                if not _is_routed(key) or get_setting_key(key) in routed_keys
            }
        )
    for key in filter(_is_routed, defaults):
        if get_setting_key(key) not in accepted_keys and get_group(key) not in applied_overrides:
            raise BenchError(_format_unknown_key_message(f"figure/{name}.yaml", key, accepted_keys))

    return FigureSpec(
        name=name,
        figure=figure,
        figure_keys=figure_keys,
        accepted_keys=accepted_keys - set(fixed_keys),
        user_definition=None if composer.is_built_in("figure", name) else node,
        run_overrides=run_overrides,
        cell_names=cell_names,
    )


def _split_figure_node(name: str, node: Node) -> tuple[ComponentNode, Overrides]:
    """Split a figure's YAML content into its `_target_` and `figure.KEY` settings, and its run defaults."""
    if any(isinstance(value, dict) for value in node.values()):
        raise BenchError(f"figure/{name}.yaml must be a flat list of settings, such as `method.alpha: 3`.")
    figure_node = {}
    defaults = {}
    for key, value in node.items():
        if key == "_target_" or key.startswith("figure."):
            figure_node[key.removeprefix("figure.")] = value
        else:
            defaults[key] = format_sweep(value)
    return ComponentNode("figure", name, figure_node), defaults


def _get_figure_type(component: ComponentNode) -> type[Figure]:
    if not issubclass(component.component_type, Figure):
        raise BenchError(
            f"the _target_ of figure/{component.name}.yaml is not a figure. Copy one from conf/figure/."
        )
    return component.component_type


def _get_cell_selection(cell_names: list[str]) -> Overrides:
    """Return the `method` and `decoder` sweeps of the smallest grid that contains `cell_names`."""
    if not cell_names:
        return {}
    methods, decoders = zip(*map(split_cell_name, cell_names), strict=True)
    return {"method": ",".join(dict.fromkeys(methods)), "decoder": ",".join(dict.fromkeys(decoders))}


def _instantiate_figure(
    composer: Composer, component: ComponentNode, overrides: Overrides, run_settings: Overrides
) -> Figure:
    """Create the figure, resolving its interpolations in the first cell of `run_settings`."""
    resolver = CellResolver(composer)
    cell = resolver.resolve_cells(run_settings, strict=False)[0]
    figures: list[Figure] = [
        configs["figure"].value
        for configs in resolver.resolve_components(cell, {"figure": component}, overrides)
    ]
    for key in component.annotations:
        if any(vars(figure)[key] != vars(figures[0])[key] for figure in figures):
            raise BenchError(f"figure.{key} has several values. Give one, or a [list] if it takes one.")
    return figures[0]


def _is_routed(key: str) -> bool:
    return "." in key and get_group(key) in ROUTED_GROUPS


def _list_routed_keys(composer: Composer, settings: Overrides) -> set[str]:
    """Return the keys of the datasets, methods and decoders that `settings` selects, with the baseline's."""
    names = [(group, name) for group in ROUTED_GROUPS for name in composer.list_names(group, settings)]
    names += composer.get_baseline_names(settings).items()
    return list_setting_keys(composer.get_component(group, name) for group, name in names if name)


def _format_unknown_key_message(source: str, key: str, accepted_keys: set[str]) -> str:
    alternatives = sorted(name for name in accepted_keys if name.startswith(f"{get_group(key)}."))
    if "." in key and alternatives:
        return f"{source} has no setting {key}. Leave it out, or use: {', '.join(alternatives)}."
    return f"{source} has no setting {key}. Leave it out."
