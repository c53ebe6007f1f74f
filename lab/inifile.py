"""Writes configuration files."""

from pathlib import Path

Sections = dict[str, dict[str, object]]


def write_ini(path: Path, sections: Sections) -> Path:
    lines = []
    for section, options in sections.items():
        lines.append(f"[{section}]")
        lines += (f"{name} = {value}" for name, value in options.items() if value is not None)
    path.write_text("\n".join(lines) + "\n")
    return path
