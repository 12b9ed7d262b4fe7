"""WARP: repairing wrong predictions by a QP on linearised gaps. docs/repair.md explains it."""
