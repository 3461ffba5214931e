"""The interface through which a batch reports its progress."""


class BatchObserver:
    """Receives a batch's progress. A method may raise an exception to abort the batch.

    On a GPU, a method is called when its step has been enqueued, not when the step has finished.
    """

    def on_windows(self, finished_count: int, remaining_count: int, crf_work: float) -> None:
        """Called before the first batch of windows at a scale, and when each batch has finished.

        Raising `InputTooLargeError` makes a `ScaleSearch` use the previous scale.

        Args:
            finished_count: The number of windows in that batch, or 0 before the first.
            remaining_count: The number of windows that remain at this scale.
            crf_work: The work of the stages after the network at this scale. See `cost.estimate_work`.
        """

    def on_unary(self) -> None:
        """Called after the unary stage."""

    def on_lattice(self, vertex_count: int) -> None:
        """Called when the lattice has been built, before the values at its vertices are allocated."""

    def on_iteration(self) -> None:
        """Called after each mean-field iteration."""


NULL_OBSERVER = BatchObserver()
