"""Looks up display names in pci.ids, for devices that the built-in table lacks.

These names are never used for traits.
"""

import functools
import re
from collections.abc import Iterable

from node_agent.host.sysroot import Sysroot
from node_agent.model.pci import PciId
from node_agent.model.text import one_line

LOCATIONS = ("usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids")
_LIMIT = 8 << 20


@functools.lru_cache(maxsize=64)
def look_up(root: Sysroot, pci_id: PciId) -> tuple[str | None, str | None]:
    """Return the vendor's and the product's names from the sysroot's own pci.ids."""
    for path in LOCATIONS:
        try:
            text = root.read(path, _LIMIT).decode(errors="replace")
        except OSError:
            continue
        vendor = re.search(rf"^{pci_id.vendor}  (.+)\n?((?:[\t#].*\n?)*)", text, re.MULTILINE)
        if vendor:
            product = re.search(rf"^\t{pci_id.product}  (.+)", vendor[2], re.MULTILINE)
            return one_line(vendor[1], 100), one_line(product[1], 100) if product else None
    return None, None


def marketing_name(product: str) -> str:
    """Return the part in brackets, such as `GeForce RTX 4090` from `AD102 [GeForce RTX 4090]`."""
    bracketed = re.search(r"\[([^\]]+)\]$", product)
    return bracketed[1] if bracketed else product


def excerpt(root: Sysroot, ids: Iterable[PciId]) -> str:
    """Return a pci.ids with only these devices, so that a capture shows the same names."""
    lines: list[str] = []
    for pci_id in sorted(set(ids)):
        vendor, product = look_up(root, pci_id)
        heading = f"{pci_id.vendor}  {vendor}\n"
        if vendor and heading not in lines:
            lines.append(heading)
        if product:
            lines.append(f"\t{pci_id.product}  {product}\n")
    return "".join(lines)
