import gc

from node_agent.features.history.logbook import Logbook
from node_agent.features.history.model import Event, Identity, SlotLog
from node_agent.model.pci import PciAddress


def test_a_history_that_has_been_read_does_not_wait_for_the_collector(tmp_path):
    def events_in_memory():
        return sum(type(each) is Event for each in gc.get_objects())

    event = Event(1.0, PciAddress.parse("0000:17:00.0"), Identity("tag", "T4"), "use", "Held.")
    logbook = Logbook(str(tmp_path))
    logbook.update("slot", lambda _: SlotLog(events=(event,) * 50))
    gc.collect()
    gc.disable()
    try:
        before = events_in_memory()
        assert len(logbook.read()[0]["slot"].events) == 50
        assert events_in_memory() <= before
    finally:
        gc.enable()
