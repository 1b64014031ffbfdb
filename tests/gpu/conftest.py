from support.gpus import build_simulator


def pytest_collection_finish():
    """No test's timeout has started yet, however long the compiler takes."""
    build_simulator()
