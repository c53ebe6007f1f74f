"""Stands in for dcgm-exporter, which needs a GPU: it serves the text that it is given."""

from lab.servers.loopback import Loopback, QuietHandler


class Exporter(Loopback):
    def __init__(self) -> None:
        self.text = ""
        self.status = 200
        exporter = self

        class Handler(QuietHandler):
            def do_GET(self) -> None:  # noqa: N802
                self.answer(exporter.status, "text/plain", exporter.text.encode())

        super().__init__(Handler)
        self.url += "/metrics"

    def show(
        self,
        address: str,
        model: str = "NVIDIA A100-PCIE-40GB",
        uuid: str = "GPU-0",
        **values: object,
    ) -> None:
        """Each keyword is a field's name after DCGM_FI_DEV_."""
        labels = f'gpu="0",UUID="{uuid}",pci_bus_id="0000{address.upper()}",modelName="{model}"'
        self.text = "".join(f"DCGM_FI_DEV_{name}{{{labels}}} {v}\n" for name, v in values.items())
