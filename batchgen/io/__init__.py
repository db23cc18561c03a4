"""Tables in and out. The files here are what sources and sinks share."""
