"""Sources and sinks: arrays that are read and written box by box, in any format."""
