"""Pure decisions: no files, sockets or clocks."""
