// Line charts, bar charts and histograms, as inline SVG.

const COLORS = ["#3b7dd8", "#e0762c", "#2f9e63", "#c2439a", "#8a67d6", "#b59a16", "#22a3ad", "#d64545"];
const CHART_WIDTH = 300;
const CHART_HEIGHT = 160;
const PLOT_AREA = { left: 42, right: CHART_WIDTH - 12, top: 8, bottom: CHART_HEIGHT - 30 };
const MAX_TICK_INTERVALS = 5;
const BAR_WIDTH_FRACTION = 0.94;
const LABEL_CHARACTER_WIDTH = 5.6;
const LABEL_ROW_HEIGHT = 11;
const MAX_LABEL_ROWS = 2;
// The markers of one category are spread over at most this fraction of its width, so that they do not overlap.
const CATEGORY_SPREAD = 0.5;
const MAX_MARKER_SPACING = 7;
// Series that share a color differ in these, so that 40 series have distinct lines.
const DASH_PATTERNS = ["none", "6 2.5", "1.5 2", "7 2 1.5 2", "3 4"];
const MARKER_PATHS = [
  "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
  "M0-3.8L3.8 3H-3.8Z",
  "M-2.8-2.8H2.8V2.8H-2.8Z",
  "M0-4L4 0L0 4L-4 0Z",
];

function getSeriesStyle(index, colors) {
  const variant = Math.floor(index / colors.length);
  return {
    color: colors[index % colors.length],
    dashPattern: DASH_PATTERNS[variant % DASH_PATTERNS.length],
    markerPath: MARKER_PATHS[variant % MARKER_PATHS.length],
  };
}

const renderPolyline = (coordinates, { color, dashPattern }) => svg("polyline", {
  points: coordinates.join(" "), fill: "none", stroke: color, "stroke-width": 1.4, "stroke-dasharray": dashPattern,
});
const renderMarker = ([x, y], { color, markerPath }, tooltip) =>
  svg("path", { class: "marker", d: markerPath, transform: `translate(${x} ${y})`, fill: color }, tooltip);

// Returns `count` colors that change gradually from blue to orange.
const createColorScale = (count) =>
  range(count).map((index) => `oklch(0.64 0.16 ${270 - (230 * index) / Math.max(1, count - 1)})`);

// Returns a linear axis that maps the range of `values` to the coordinates from `start` to `end`.
function createLinearAxis(values, start, end, minStep = 0) {
  let min = values.reduce((a, b) => Math.min(a, b));
  let max = values.reduce((a, b) => Math.max(a, b));
  if (max - min <= 1e-6 * Math.abs(max)) {
    // Constant values need a nonzero range.
    min -= (Math.abs(min) || 1) / 10;
    max += (Math.abs(max) || 1) / 10;
  }
  const decade = 10 ** Math.floor(Math.log10((max - min) / 4));
  const stepFactor = [1, 2, 5, 10].find((factor) => (max - min) / (decade * factor) <= MAX_TICK_INTERVALS);
  const step = Math.max(minStep, decade * stepFactor);
  const firstTick = Math.ceil(min / step - 1e-9);
  const lastTick = Math.floor(max / step + 1e-9);
  return {
    ticks: range(lastTick - firstTick + 1).map((index) => (firstTick + index) * step),
    formatTick: (tick) => (step >= 1000 ? COMPACT_FORMAT.format(tick) : String(Number(tick.toPrecision(6)))),
    scale: (value) => start + ((value - min) / (max - min)) * (end - start),
  };
}

// Returns an axis with a tick at each distinct value. `scaleName` is "linear", "log" or "category".
function createValueAxis(values, start, end, scaleName) {
  const ticks = [...new Set(values)];
  if (scaleName === "category") {
    ticks.sort(compareNaturally);
    const categoryWidth = (end - start) / ticks.length;
    const scale = (value) => start + (ticks.indexOf(value) + 0.5) * categoryWidth;
    return { ticks, formatTick: String, scale, categoryWidth };
  }
  ticks.sort((a, b) => a - b);
  const transform = scaleName === "log" ? Math.log : (value) => value;
  const { scale } = createLinearAxis(ticks.map(transform), start, end);
  const formatTick = (tick) => (tick >= 1e5 ? COMPACT_FORMAT : FOUR_DIGIT_FORMAT).format(tick);
  return { ticks, formatTick, scale: (value) => scale(transform(value)) };
}

// Assigns each tick label to the first row in which it overlaps no other, and omits it if there is no such row.
function arrangeTickLabels({ ticks, formatTick, scale }) {
  const rowEnds = Array(MAX_LABEL_ROWS).fill(-Infinity);
  return ticks.flatMap((tick) => {
    const text = formatTick(tick);
    const halfWidth = (text.length * LABEL_CHARACTER_WIDTH) / 2;
    const x = Math.min(scale(tick), CHART_WIDTH - halfWidth);
    const row = rowEnds.findIndex((rowEnd) => x - halfWidth > rowEnd);
    if (row < 0) return [];
    rowEnds[row] = x + halfWidth;
    return [{ text, x, row }];
  });
}

// Renders the axes and `renderMarks(scaleY)`.
function renderChart(title, xLabel, xAxis, yValues, renderMarks) {
  const { left, right, top, bottom } = PLOT_AREA;
  const yAxis = createLinearAxis(yValues, bottom, top);
  const xTickLabels = arrangeTickLabels(xAxis);
  const height = CHART_HEIGHT + LABEL_ROW_HEIGHT * Math.max(0, ...xTickLabels.map(({ row }) => row));
  const renderLabel = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
  return html("figure", {}, html("figcaption", {}, title), svg(
    "svg", { viewBox: `0 0 ${CHART_WIDTH} ${height}`, role: "img", "aria-label": title },
    yAxis.ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: yAxis.scale(tick), y2: yAxis.scale(tick) }),
      renderLabel(left - 5, yAxis.scale(tick) + 3, "end", yAxis.formatTick(tick)),
    ]),
    svg("g", { class: "x-ticks" },
      xTickLabels.map(({ text, x, row }) => renderLabel(x, bottom + 13 + row * LABEL_ROW_HEIGHT, "middle", text))),
    renderLabel((left + right) / 2, height - 3, "middle", xLabel),
    renderMarks(yAxis.scale),
  ));
}

// Each series is a list of {x, y, name}. A point gets a marker if it has a name or is the only one of its series.
// `xScale` applies only with `hasTickPerValue`. Returns null if there is no data.
function renderLineChart(title, xLabel, series, options = {}) {
  const { colors = COLORS, hasIntegerX = false, hasTickPerValue = false, xScale = "linear" } = options;
  const definedSeries = series.map((points) => points.filter(({ x, y }) => isDefined(x) && isDefined(y)));
  const allPoints = definedSeries.flat();
  if (!allPoints.length) return null;
  const xValues = allPoints.map(({ x }) => x);
  const xAxis = hasTickPerValue
    ? createValueAxis(xValues, PLOT_AREA.left, PLOT_AREA.right, xScale)
    : createLinearAxis(xValues, PLOT_AREA.left, PLOT_AREA.right, hasIntegerX ? 1 : 0);
  const markerSpacing = Math.min(MAX_MARKER_SPACING, (CATEGORY_SPREAD * (xAxis.categoryWidth ?? 0)) / series.length);

  const renderSeries = (scaleY) => definedSeries.map((points, index) => {
    const style = getSeriesStyle(index, colors);
    const xOffset = markerSpacing * (index - (series.length - 1) / 2);
    const getCoordinates = ({ x, y }) => [xAxis.scale(x) + xOffset, scaleY(y)];
    const lineCoordinates = points.map(getCoordinates).sort(([a], [b]) => a - b);
    const markers = points.filter(({ name }) => name || points.length === 1).map((point) =>
      renderMarker(getCoordinates(point), style, svg("title", {}, `${point.name ?? title}: ${formatValue(point.y)}`)));
    // Categories have no order, so no line joins them.
    return svg("g", { "data-series": index }, !xAxis.categoryWidth && renderPolyline(lineCoordinates, style), markers);
  });
  return renderChart(title, xLabel, xAxis, allPoints.map(({ y }) => y), renderSeries);
}

// `edges` has one more element than `counts`.
function renderBarChart(title, xLabel, edges, counts) {
  const bins = range(counts.length)
    .map((index) => ({ start: edges[index], end: edges[index + 1], count: counts[index] }))
    .filter(({ count }) => count);
  if (!bins.length) return null;
  const xAxis = createLinearAxis(bins.flatMap(({ start, end }) => [start, end]), PLOT_AREA.left, PLOT_AREA.right);
  const scaleX = xAxis.scale;
  const renderBars = (scaleY) => bins.map(({ start, end, count }) => {
    const width = BAR_WIDTH_FRACTION * (scaleX(end) - scaleX(start));
    const height = scaleY(0) - scaleY(count);
    const tooltip = svg("title", {}, `${formatValue(start)} to ${formatValue(end)}: ${formatValue(count)}`);
    return svg("rect", { x: scaleX(start), width, y: scaleY(count), height, fill: COLORS[0] }, tooltip);
  });
  return renderChart(title, xLabel, xAxis, [0, ...counts], renderBars);
}

// Values outside [min, max] are counted in the first or last bin.
function renderHistogram(title, xLabel, values, min, max, binCount = 30) {
  const counts = Array(binCount).fill(0);
  for (const value of values.filter(isDefined)) {
    const bin = Math.floor(((value - min) / (max - min)) * binCount);
    counts[clamp(bin, 0, binCount - 1)] += 1;
  }
  const edges = range(binCount + 1).map((index) => min + (index * (max - min)) / binCount);
  return renderBarChart(title, xLabel, edges, counts);
}

// Pointing at an entry, or focusing it, dims the other series of the charts that share the legend's parent.
function renderLegend(names, colors = COLORS) {
  const legend = html("p", { class: "legend" });
  const highlightSeries = (index) => {
    for (const group of legend.parentElement.querySelectorAll("[data-series]")) {
      group.classList.toggle("dimmed", index !== null && group.dataset.series !== String(index));
    }
  };
  const entries = names.map((name, index) => {
    const style = getSeriesStyle(index, colors);
    const sample = svg("svg", { viewBox: "0 0 30 10", "aria-hidden": true },
      renderPolyline([[0, 5], [30, 5]], style), renderMarker([15, 5], style));
    const entry = html("span", { tabindex: 0 }, sample, name);
    entry.onmouseenter = entry.onfocus = () => highlightSeries(index);
    entry.onmouseleave = entry.onblur = () => highlightSeries(null);
    return entry;
  });
  return populateElement(legend, {}, entries);
}
