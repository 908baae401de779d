"""FX tracing, make_fx and the Python dispatcher."""
