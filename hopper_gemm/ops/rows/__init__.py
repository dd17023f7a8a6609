"""The ops that pass once over rows: `rms_norm` and `rope`."""
