"""The kinds of net file. A new one is a module here, with a `layout.Container`, and its place in this list."""

from cudatrainer.nets.containers.caissa import Caissa
from cudatrainer.nets.containers.plain import Plain
from cudatrainer.nets.containers.stockfish import Stockfish
from cudatrainer.nets.layout import Container

CONTAINERS: tuple[type[Container], ...] = Caissa, Plain, Stockfish
NET_SUFFIXES = tuple(each.suffix for each in CONTAINERS)
