from support.gpus import build_simulator


def pytest_collection_finish():
    """Compile the simulator now, so that compilation does not count against any test's timeout."""
    build_simulator()
