class EmulationError(Exception):
    """A kernel could not be built for the emulator, or did something there that it must not do on a GPU."""
