// The final metrics of several runs, plotted against what differs between them.
// `describe_differences` in sae/runs/run_comparison.py documents `axes`, `dependent_settings` and `datasets`.

const COMPARISON_CHART_TITLES = {
  explained_variance: "Explained variance",
  ce_increase: "Loss increase (nats)",
  l0: "L0",
  dead_fraction: "Dead fraction",
  mcc: "MCC",
  f1: "F1",
};
const SPARSITY_SETTINGS = ["l0", "coefficient"];
const MEASURED_L0 = "measured L0";

// Returns the choices for the x axis, the default first.
function listXAxes(runs, axes) {
  const l0Axis = { name: MEASURED_L0, scale: "linear", values: runs.map(({ metrics }) => metrics.l0) };
  const isSparsityVaried = axes.some(({ name }) => SPARSITY_SETTINGS.includes(name));
  return isSparsityVaried ? [l0Axis, ...axes] : [...axes, l0Axis];
}

// Returns a map from the name of each series to the indices of its runs, which agree on every axis but `xAxis`.
function groupRunsIntoSeries(runs, axes, xAxis) {
  const plottedNames = xAxis.name === MEASURED_L0 ? SPARSITY_SETTINGS : [xAxis.name];
  const seriesAxes = axes.filter(({ name }) => !plottedNames.includes(name));
  const compareRuns = (first, second) => seriesAxes
    .map(({ scale, values }) => {
      const [a, b] = [values[first], values[second]];
      return scale === "category" ? compareNaturally(a, b) : a - b;
    })
    .find(Boolean) ?? 0;
  const runIndicesByName = new Map();
  for (const index of range(runs.length).sort(compareRuns)) {
    const seriesName = seriesAxes.map(({ name, values }) => `${name} ${values[index]}`).join(", ");
    runIndicesByName.set(seriesName, [...(runIndicesByName.get(seriesName) ?? []), index]);
  }
  return runIndicesByName;
}

function renderComparisonCharts(runs, axes, xAxis) {
  const runIndicesByName = groupRunsIntoSeries(runs, axes, xAxis);
  const isMeasuredL0 = xAxis.name === MEASURED_L0;
  const xLabel = xAxis.scale === "log" ? `${xAxis.name} (log scale)` : xAxis.name;
  const options = { xScale: xAxis.scale, hasTickPerValue: !isMeasuredL0 };
  const charts = Object.entries(COMPARISON_CHART_TITLES)
    .filter(([metricName]) => !(isMeasuredL0 && metricName === "l0"))
    .map(([metricName, title]) => {
      const getPoint = (index) =>
        ({ x: xAxis.values[index], y: runs[index].metrics[metricName], name: runs[index].name });
      const series = [...runIndicesByName.values()].map((runIndices) => runIndices.map(getPoint));
      return renderLineChart(title, xLabel, series, options);
    });
  const legend = runIndicesByName.size > 1 && renderLegend([...runIndicesByName.keys()]);
  return html("div", {}, legend, html("div", { class: "charts large" }, charts));
}

function renderComparisonSection(runs, { axes, dependent_settings }) {
  const xAxes = listXAxes(runs, axes);
  const select = html("select", { id: "x-axis" }, xAxes.map(({ name }) => html("option", {}, name)));
  const chartPanel = html("div", { id: "comparison" }, renderComparisonCharts(runs, axes, xAxes[0]));
  select.onchange = () => chartPanel.replaceChildren(renderComparisonCharts(runs, axes, xAxes[select.selectedIndex]));
  const note = `These settings differ too, but none varies on its own: ${dependent_settings.join(", ")}.`;
  return html("section", {},
    html("h2", {}, html("label", {}, "Held-out metrics against ", select)),
    dependent_settings.length > 0 && html("p", { class: "muted" }, note),
    chartPanel);
}

function renderDataWarning(datasets) {
  const items = datasets.map((description, index) => html("li", {}, html("b", {}, `data ${index + 1}: `), description));
  const title = html("b", {}, "These runs use different data, so their metrics are not directly comparable");
  return datasets.length > 0 && html("div", { class: "health unknown", id: "datasets" }, title, html("ul", {}, items));
}
