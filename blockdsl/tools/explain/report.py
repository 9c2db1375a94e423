"""Gathers the facts about one compilation into an HTML page. All users' text is escaped here."""

from __future__ import annotations

import linecache
import os
import string
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from blockdsl.backends.base import HOST, Grid
from blockdsl.backends.device.binary import GpuBinary
from blockdsl.backends.device.host_copies import HostCopies, can_run_on_copies
from blockdsl.backends.options import Options
from blockdsl.backends.target import Target, gpu_driver
from blockdsl.errors import KernelFault, Location
from blockdsl.frontend.source import Source
from blockdsl.ir.printer import Lines
from blockdsl.passes.driver import Trace
from blockdsl.runtime.compiled import CompiledKernel, compile_function
from blockdsl.runtime.specialize import Call
from blockdsl.sim import Tally
from blockdsl.sim.counters import SECTOR_BYTES
from blockdsl.tools.explain import listings, pictures, resources
from blockdsl.tools.explain.conversions import conversions
from blockdsl.tools.explain.schedules import schedules


class Report(str):
    """The page's HTML."""

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self, encoding="utf-8")

    def __repr__(self) -> str:
        return f"<kernel report: {len(self)} characters of HTML>"

    def _repr_html_(self) -> str:
        """Return the page in a frame, which keeps its styles and script from the notebook's."""
        frame = 'iframe sandbox="allow-scripts" style="width: 100%; height: 760px; border: 0"'
        return f'<div><{frame} srcdoc="{escape(self)}"></iframe></div>'


class _Page:
    """Writes the parts of the page that are tied to lines of `sources`."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.files = list(dict.fromkeys(source.file for source in sources))

    def link(self, location: Location | None) -> str:
        """Return the attribute that ties an element to a source line."""
        if location is None or not location.line or location.file not in self.files:
            return ""
        return f' data-line="{self.files.index(location.file)}-{location.line}"'

    def code(self, lines: Lines) -> str:
        return "".join(f"<div{self.link(at)}>{escape(text)} </div>" for text, at in lines)

    def source(self) -> Iterator[str]:
        for source in self.sources:
            numbered = enumerate(source.lines, source.first)
            lines: Lines = [
                (f"{n:4}  {text.rstrip()}", Location(source.file, n)) for n, text in numbered
            ]
            yield f"<h3>{escape(os.path.basename(source.file))}</h3>{self.code(lines)}"

    def row(self, location: Location | None, *cells: str) -> str:
        text = linecache.getline(location.file, location.line).strip() if location else ""
        first = f'<td title="{escape(text)}">{escape(str(location or ""))}</td>'
        rest = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        return f"<tr{self.link(location)}>{first}{rest}</tr>"


def _table(headings: Iterable[str], rows: Iterable[str]) -> str:
    heading = "".join(f"<th>{text}</th>" for text in headings)
    return f"<table><tr>{heading}</tr>{''.join(rows)}</table>"


def _tally_cells(tally: Tally) -> list[str]:
    widths = ", ".join(f"{kind} {size} B" for kind, size in sorted(tally.widths))
    sectors = tally.global_requests and tally.sectors / tally.global_requests
    return [
        str(tally.instructions),
        widths,
        f"{sectors:.1f}" if sectors else "",
        f"{tally.bank_conflicts} in {tally.shared_requests}" if tally.shared_requests else "",
    ]


def _simulation(page: _Page, call: Call, compiled: CompiledKernel, grid: Grid) -> str:
    binary, device = compiled.binary, call.device()
    assert isinstance(binary, GpuBinary)
    if not (all(grid) and can_run_on_copies(compiled.program, call.values)):
        return "<p>Not simulated: the grid is empty, or the kernel follows bare addresses.</p>"
    copies = HostCopies(call.values, device, None if device == HOST else gpu_driver(device))
    try:
        by_line = binary.simulate(grid, copies.args).by_line
    except KernelFault as fault:
        return f"<p>The simulation faulted:</p><pre>{escape(str(fault))}</pre>"
    rows = (page.row(at, *_tally_cells(by_line[at])) for at in sorted(by_line) if page.link(at))
    headings = ("Line", "Instructions", "Access widths", "Sectors per request", "Bank conflicts")
    return (
        f"<p>Simulated on the grid {grid}. A request is one instruction of one warp, and widths "
        f"are per thread. A sector is {SECTOR_BYTES} bytes: a fully coalesced request touches "
        f"width &times; lanes / {SECTOR_BYTES} of them, and any more is wasted.</p>"
    ) + _table(headings, rows)


def _gpu_sections(
    page: _Page, call: Call, compiled: CompiledKernel, trace: Trace, grid: Grid
) -> Iterator[str]:
    assert isinstance(compiled.binary, GpuBinary)
    if notes := compiled.binary.notes:
        yield "<h2>What holds it back</h2>"
        yield _table(("Line", "Reason"), (page.row(*note) for note in notes))
    yield f"<h2>Each line</h2>{_simulation(page, call, compiled, grid)}"
    for at, actions in schedules(trace.after("schedule_loops")):
        yield f"<h2>The pipeline of the loop at {escape(str(at))}</h2>"
        yield _table(("Line", "Iteration", "Step"), (page.row(*action) for action in actions))
    laid_out = trace.after("assign_layouts")
    if moves := list(conversions(laid_out)):
        yield "<h2>Where blocks change layout</h2>"
        yield _table(("Line", "Block", "How it moves"), (page.row(*move) for move in moves))
    yield (
        "<h2>Which thread holds which element</h2><p>The first "
        f"{pictures.ROWS} rows and {pictures.COLUMNS} columns of each block; a 1-D block is "
        "wrapped. A number is a thread, and a hue is a warp.</p>"
    )
    for at, caption, svg in pictures.pictures(laid_out):
        words = escape(f"{at}: {caption}")
        yield f"<figure{page.link(at)}><figcaption>{words}</figcaption>{svg}</figure>"


def explain(call: Call, target: Target, options: Options, grid: Grid) -> Report:
    trace = Trace(verify=True)  # Verifying makes every pass run, whatever the disk cache holds.
    compiled = compile_function(call.function, call.signature(target), target, options, trace)
    captured = (capture.read() for capture in compiled.captures.found.values())
    callees = (value for value in captured if isinstance(value, Source))
    page = _Page(list(dict.fromkeys([call.function.source, *callees])))
    facts = resources.resources(compiled.binary, target.chip).items()
    summary = [f"<dl>{''.join(f'<dt>{k}</dt><dd>{escape(v)}</dd>' for k, v in facts)}</dl>"]
    if isinstance(compiled.binary, GpuBinary):
        summary += _gpu_sections(page, call, compiled, trace, grid)
    stages = list(listings.listings(compiled, trace))
    panes = (f'<section class="code" hidden>{page.code(lines)}</section>' for _, lines in stages)
    template = string.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return Report(
        template.substitute(
            title=escape(f"{compiled.name} on {target}"),
            source="".join(page.source()),
            tabs="".join(f"<button>{name}</button>" for name, _ in stages),
            summary="".join(summary),
            stages="".join(panes),
        )
    )
