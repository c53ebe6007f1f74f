"""Data-centre accelerators by PCI id.

Flavors name the traits that come from this table, so an entry is never renamed. A name has no
brand word or form factor, and has the memory size only where the model is sold in several.
"""

from node_agent.model.pci import PciId

NVIDIA, AMD, INTEL, HUAWEI, HABANA, HYGON = "10de", "1002", "8086", "19e5", "1da3", "1d94"

VENDORS = {
    NVIDIA: "NVIDIA",
    AMD: "AMD",
    INTEL: "Intel",
    HUAWEI: "Huawei",
    HABANA: "Habana",
    HYGON: "Hygon",
}

_PRODUCTS_BY_MODEL = {
    NVIDIA: {
        "M2070": "06d2",
        "M2075": "1094",
        "M2090": "1091",
        "K10": "118f",
        "K20": "101f 1022 1026 1028",
        "K20X": "101e 1020 1021",
        "K40": "1023 1024 1027 1029 102a 102e",
        "K80": "102d",
        "M4": "1431",
        "M6": "13f3",
        "M10": "13bd",
        "M40": "17fd",
        "M60": "13f2",
        "P4": "1bb3",
        "P6": "1bb4",
        "P40": "1b38",
        "P100 12GB": "15f7",
        "P100 16GB": "15f8 15f9",
        "V100 16GB": "1db1 1db2 1db3 1db4 1df5",
        "V100 32GB": "1db5 1db6 1db7 1db8",
        "V100S": "1df6",
        "T4": "1eb8",
        "T4G": "1eb4",
        "RTX 6000": "1e30 1e36 1e78",
        "A2": "25b6",
        "A10": "2236",
        "A10G": "2237",
        "A10M": "2238",
        "A30": "20b7",
        "A30X": "20b9",
        "A40": "2235",
        "A100 40GB": "20b0 20b1 20f1",
        "A100 64GB": "20b3",
        "A100 80GB": "20b2 20b5",
        "A100X": "20b8",
        "A800 40GB": "20bd 20f6",
        "A800 80GB": "20f3 20f5",
        "RTX A4000": "24b0",
        "RTX A4500": "2232",
        "RTX A5000": "2231",
        "RTX A5500": "2233",
        "RTX A6000": "2230",
        "L2": "27b6",
        "L4": "27b8",
        "L20": "26b7 26ba",
        "L40": "26b5",
        "L40S": "26b9",
        "RTX 4000 Ada": "27b0 27b2",
        "RTX 4500 Ada": "27b1",
        "RTX 5000 Ada": "26b2",
        "RTX 5880 Ada": "26b3",
        "RTX 6000 Ada": "26b1",
        "H20 96GB": "2329",
        "H20 141GB": "232c",
        "H100 64GB": "2337",
        "H100 80GB": "2330 2331",
        "H100 94GB": "2321 2339",
        "H100 96GB": "2338 233d",
        "H200": "2335 233b",
        "H800 80GB": "2322 2324",
        "H800 94GB": "233a",
        "GH200 96GB": "2342",
        "GH200 144GB": "2348",
        "B200": "2901",
        "B300": "3182",
        "GB200": "2941",
        "GB300": "31c2 31c3",
        "RTX PRO 4500 Blackwell": "2c31 2c3a",
        "RTX PRO 6000 Blackwell": "2bb1 2bb4 2bb5",
    },
    AMD: {
        "S7150": "6929",
        "V520": "7362",
        "V620": "73a1",
        "V710": "7460",
        "MI25": "6860",
        "MI50": "66a1",
        "MI100": "738c 738e",
        "MI210": "740f",
        "MI250": "740c",
        "MI250X": "7408",
        "MI300A": "74a0",
        "MI300X": "74a1 74a9",
        "MI308X": "74a2",
        "MI325X": "74a5",
        "MI350X": "75a0",
        "MI355X": "75a3",
    },
    INTEL: {
        "Flex 140": "56c1",
        "Flex 170": "56c0",
        "Flex 170V": "56c2",
        "Max 1100": "0bd9 0bda 0bdb",
        "Max 1350": "0bd7 0bd8",
        "Max 1450": "0b69",
        "Max 1550": "0bd5 0bd6",
        "B50": "e212",
        "B60": "e211",
    },
    HUAWEI: {
        "Ascend 310": "d100",
        "Ascend 310P": "d500",
        "Ascend 910": "d801",
        "Ascend 910B": "d802",
    },
    HABANA: {
        "Goya": "0001",
        "Greco": "0030",
        "Gaudi": "1000 1010",
        "Gaudi2": "1020 1021",
        "Gaudi3": "1060 1063",
    },
    HYGON: {"K100 AI": "6211"},
}

MODELS = {
    PciId(vendor, product): model
    for vendor, models in _PRODUCTS_BY_MODEL.items()
    for model, products in models.items()
    for product in products.split()
}

# Boards that share a product id with another model, and differ in their subsystem id.
_BOARDS = {
    (PciId(NVIDIA, "25b6"), "14a9"): "A16",
    (PciId(NVIDIA, "1e30"), "129e"): "RTX 8000",
    (PciId(NVIDIA, "1e78"), "13d8"): "RTX 8000",
}


# The SXM modules before Ampere, whose NVLink peers must be reset together, and XGMI hives.
_LINKED = {
    NVIDIA: ("15f9", "15fb", "1db0", "1db1", "1db2", "1db5", "1db7", "1db8"),
    AMD: ("738c", "738e", "7408", "740c", "74a0", "74a2", "74a5", "75a0"),
}


def is_linked(pci_id: PciId) -> bool:
    """Whether a reset of this model can disturb the others of its model in the host."""
    return pci_id.product in _LINKED.get(pci_id.vendor, ())


def model_name(pci_id: PciId, subsystem: PciId | None = None) -> str | None:
    board = _BOARDS.get((pci_id, subsystem.product)) if subsystem else None
    return board or MODELS.get(pci_id)


_ON_BOARDS = "1db1 1db5 1db8 20b0 20b2 20f3 2324 2329 2330 2335 2901"


def is_on_a_board(pci_id: str) -> bool:
    """Whether it is one of NVIDIA's SXM modules, which sell best together with their peers."""
    vendor, _, product = pci_id.partition(":")
    return vendor == NVIDIA and product in _ON_BOARDS.split()
