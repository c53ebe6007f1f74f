"""Pure decisions about layouts: which card gets what, in which steps, and when."""
