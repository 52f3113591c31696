"""The text that is hashed into the file names of a user's table."""

from dataclasses import dataclass

from cale_bench.tables.spec import TableSpec


@dataclass(frozen=True)
class TableFingerprint:
    """Text whose `repr` is the text itself, because `get_output_name` hashes the `repr` of a definition."""

    text: str

    def __repr__(self) -> str:
        return self.text


def compute_table_fingerprint(spec: TableSpec) -> TableFingerprint:
    """Serialize `spec` in a fixed format that is independent of Python class and field names.

    Any change to the format renames the output files and the manifest of every user's table.
    """
    positions = ", ".join(
        f"Slot(section={position.section!r}, row={position.row!r}, group={position.group!r}, "
        f"column={position.column!r}, metric={position.metric!r}, settings={settings!r})"
        for position, settings in spec.settings_by_position.items()
    )
    return TableFingerprint(
        f"TableFile(name={spec.name!r}, build={spec.output_stem!r}, is_built_in={spec.is_built_in!r}, "
        f"title={spec.title!r}, models_across={spec.models_across!r}, defaults={spec.defaults!r}, "
        f"slots=[{positions}])"
    )
