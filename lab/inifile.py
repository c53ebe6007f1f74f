"""Writes configuration files."""

from pathlib import Path

Sections = dict[str, dict[str, object]]


def as_ini(sections: Sections) -> str:
    lines = []
    for section, options in sections.items():
        lines.append(f"[{section}]")
        lines += (f"{name} = {value}" for name, value in options.items() if value is not None)
    return "\n".join(lines) + "\n"


def write_ini(path: Path, sections: Sections) -> Path:
    path.write_text(as_ini(sections))
    return path
