import pytest


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings in process-wide state."""
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()
