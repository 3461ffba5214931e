"""Finds each vertex's neighbors on the CPU, and lists them in the order that the blur reads."""

from numpy import ndarray

from crispseg.kernels.lattice.cpu.hash_table import find_slot
from crispseg.kernels.runtime.numba_parallel import ParallelKernel


@ParallelKernel
def find_neighbors_kernel(
    start: int,  # a range of one term's vertices
    stop: int,
    key_steps: ndarray,  # (d + 1,)
    keys: ndarray,  # (the term's vertex count,)
    slots: ndarray,  # the hash table over `keys`
    first_vertex: int,  # the index of the term's first vertex among all terms'
    neighbors: ndarray,  # out: (axes, vertex_count, 2) the next and the previous vertex; prefilled with -1
) -> None:
    """Look up only the next neighbor along each axis: this vertex is then that one's previous neighbor."""
    for axis in range(len(key_steps)):
        for vertex in range(start, stop):
            _, next_vertex = find_slot(slots, len(slots), keys, keys[vertex] + key_steps[axis])
            if next_vertex >= 0:
                neighbors[axis, first_vertex + vertex, 0] = first_vertex + next_vertex
                neighbors[axis, first_vertex + next_vertex, 1] = first_vertex + vertex


@ParallelKernel
def list_chains_kernel(
    start: int,  # a range of axes
    stop: int,
    neighbors: ndarray,  # (axes, vertex_count, 2)
    chains: ndarray,  # out: (axes, vertex_count) vertex indices; the sign bit marks the last of a chain
    lengths: ndarray,  # out: (axes,) how much of each row of `chains` is used
) -> None:
    """Concatenate each axis's chains. A chain is a maximal run of two or more neighbors along the axis."""
    for axis in range(start, stop):
        axis_neighbors = neighbors[axis]
        axis_chains = chains[axis]
        length = 0
        for head in range(len(axis_neighbors)):
            if axis_neighbors[head, 1] < 0 <= axis_neighbors[head, 0]:
                vertex = head
                while vertex >= 0:
                    axis_chains[length] = vertex
                    vertex = axis_neighbors[vertex, 0]
                    length += 1
                axis_chains[length - 1] -= 2**31
        lengths[axis] = length
