// The entry point: renders the report of one run or of a set, or the comparison of several.

const TRAINING_CURVE_TITLES = {
  explained_variance: "Explained variance",
  loss: "Loss",
  l0: "L0",
  dead_fraction: "Dead fraction",
  shrinkage: "Shrinkage",
  shrinkage_centred: "Centred shrinkage",
  coefficient: "Sparsity coefficient",
  samples_per_second: "Samples per second",
};
const METRIC_TITLES = {
  explained_variance: "explained variance",
  explained_variance_per_dimension: "per dimension",
  l0: "L0",
  dead_fraction: "dead",
  dense_fraction: "dense",
  shrinkage: "shrinkage",
  shrinkage_centred: "centred shrinkage",
  ce_increase: "loss increase (nats)",
  sink_explained_variance: "explained on sink rows",
};
const SET_METRIC_TITLES = {
  explained_variance: "explained variance of all sites",
  l0: "total L0",
  dead_fraction: "dead",
  ce_increase: "loss increase (nats)",
};
const SITE_CHART_TITLES = {
  explained_variance: "Explained variance",
  l0: "L0",
  dead_fraction: "Dead fraction",
  shrinkage_centred: "Centred shrinkage",
  ce_increase: "Loss increase (nats)",
};
const RECOVERY_METRIC_TITLES = {
  mcc: "MCC",
  mcc_chance: "by chance",
  f1: "F1",
  precision: "precision",
  recall: "recall",
  true_l0: "true L0",
};
// The verdicts of a run, the worst first.
const VERDICT_CLASSES = { "Needs attention": "warning", "Not fully judged": "unknown", Healthy: "" };
const CHECK_STATUSES = ["failed", "not judged", "passed"];
const VERDICT_EXPLANATION = "found: one latent represents the feature. split: several do. absorbed: other features' "
  + "latents carry it. merged: it only shares a latent with other features. missed: none of these.";
// The first 1/40 of the training records is omitted, because its extreme values would compress the y axis.
const OMITTED_RECORDS_DIVISOR = 40;

function getCurve(run, event, metricName) {
  const records = run.history.filter((record) => record.event === event);
  const start = event === "train" ? Math.floor(records.length / OMITTED_RECORDS_DIVISOR) : 0;
  return records.slice(start).map((record) => ({ x: record.samples, y: record[metricName] }));
}

const renderSection = (title, ...children) => html("section", {}, html("h2", {}, title), children);
const renderChartGrid = (...charts) => html("div", { class: "charts" }, charts);

function renderTrainingCurves(runs, colors = COLORS) {
  const renderCurves = (title, series) => renderLineChart(title, "samples", series, { colors });
  const getSeries = (event, metricName) => runs.map((run) => getCurve(run, event, metricName));
  const trainingCharts = Object.entries(TRAINING_CURVE_TITLES).map(([metricName, title]) => {
    const series = getSeries("train", metricName);
    // An all-zero curve means that the metric does not apply, except for the dead fraction.
    const isInformative = metricName === "dead_fraction" || series.flat().some(({ y }) => y);
    return isInformative && renderCurves(title, series);
  });
  return [
    trainingCharts,
    renderCurves("Held-out explained variance", getSeries("validation", "explained_variance")),
    renderCurves("Held-out L0", getSeries("validation", "l0")),
    renderCurves("Latents resampled", getSeries("resample", "restarted")),
    renderCurves("Mean max cosine with the ground truth", getSeries("snapshot", "mean_max_cosine")),
  ];
}

// Lists `checks`, failures first, under `verdict`.
function renderHealthCheck(verdict, checks) {
  const items = CHECK_STATUSES.map((listedStatus) => checks
    .filter(({ status }) => status === listedStatus)
    .map(({ name, status, message }) => html("li", {}, html("b", {}, `${name}: ${status}. `), message)));
  return html("div", { class: `health ${VERDICT_CLASSES[verdict]}`, id: "health" },
    html("b", {}, verdict), html("ul", {}, items));
}

// Lists the checks of `runs` that did not pass, under the worst of their verdicts.
function renderCombinedHealthCheck(runs, namePrefix = "") {
  const worstVerdict = Object.keys(VERDICT_CLASSES).find((verdict) => runs.some((run) => run.verdict === verdict));
  const checks = runs.flatMap((run) => run.checks
    .filter(({ status }) => status !== "passed")
    .map((check) => ({ ...check, name: `${namePrefix}${run.name}, ${check.name}` })));
  return renderHealthCheck(worstVerdict, checks);
}

// Runs before release 0.7 stored no nearest latent.
const renderNearestLatent = ({ nearest, nearest_cosine }) =>
  isDefined(nearest) && [renderLatentLinks([nearest]), `(${formatValue(nearest_cosine)})`];

function renderFeatureTable(features) {
  const metricColumns = ["verdict", "cosine", "f1", "firing_rate"].map((name) =>
    ({ title: name.replace("_", " "), getValue: (index) => features[index][name] }));
  const columns = [
    { title: "feature", getValue: (index) => index, render: String },
    ...metricColumns,
    { title: "matched latent", render: (index) => renderLatentLinks([features[index].match].filter(isDefined)) },
    { title: "nearest latent", render: (index) => renderNearestLatent(features[index]) },
    { title: "latents", render: (index) => renderLatentLinks(features[index].latents) },
    { title: "with features", render: (index) => features[index].with.join(" ") },
    { title: "why missed", render: (index) => features[index].miss_reason },
  ];
  return new SortableTable(columns, range(features.length)).element;
}

function renderRecoverySection({ metrics, features }) {
  const verdictTitles = Object.fromEntries(Object.keys(metrics.verdicts).map((name) => [name, name]));
  const tiles = renderMetricTiles({ ...metrics, ...metrics.verdicts }, { ...RECOVERY_METRIC_TITLES, ...verdictTitles });
  const explanation = html("p", { class: "muted" }, VERDICT_EXPLANATION);
  return renderSection("Feature recovery", tiles, explanation, features && renderFeatureTable(features));
}

function renderSettings(config) {
  const rows = Object.entries(config).map(([name, value]) =>
    html("tr", {}, html("td", {}, name), html("td", {}, JSON.stringify(value))));
  return html("details", {}, html("summary", {}, "Settings"), html("table", {}, rows));
}

// Makes the URL fragment "#123" show latent 123, and any other fragment the strongest latent.
function enableLatentLinks(main, browser) {
  const showLinkedLatent = () => {
    const isLatentLink = /^#\d+$/.test(location.hash);
    browser.showLatent(isLatentLink ? Number(location.hash.slice(1)) : browser.latentsByMaxValue[0]);
    if (isLatentLink) browser.detailPanel.scrollIntoView({ block: "nearest" });
  };
  addEventListener("hashchange", showLinkedLatent);
  // A link to the current fragment does not fire "hashchange".
  main.addEventListener("click", (event) => {
    if (event.target.hash === location.hash) showLinkedLatent();
  });
  showLinkedLatent();
}

async function renderRunReport(main, { runs: [run], browser: browserSettings, notes, arrays }) {
  const { metrics, config, shrinkage, checks } = run;
  const rates = metrics.firing_rate_histogram;
  const rowKind = run.history.length ? "held-out rows" : "rows";
  const rateLabel = `log10 rate, on ${rowKind}`;
  populateElement(main, {}, [
    html("h1", {}, run.name),
    html("p", { class: "muted" }, run.summary),
    run.methods && html("p", { class: "muted" }, `Methods of sae that were on: ${run.methods.join(", ") || "none"}.`),
    checks && renderHealthCheck(run.verdict, checks),
    renderMetricTiles(metrics, METRIC_TITLES),
    metrics.rows && html("p", { class: "muted" }, `Measured on ${formatValue(metrics.rows)} ${rowKind}.`),
    renderSection(run.history.length ? "Training" : "Firing", renderChartGrid(
      renderTrainingCurves([run]),
      rates && renderBarChart("Live latents by firing rate", rateLabel, rates.log10_edges, rates.latents),
      shrinkage && renderHistogram("Latents by their own shrinkage", "1 means no shrinkage", shrinkage, 0.5, 1.5),
    )),
    metrics.verdicts && renderRecoverySection(run),
  ]);

  const browser = browserSettings && new LatentBrowser(browserSettings, await decodeArrays(arrays), shrinkage ?? []);
  const noteElements = notes.map((note) => html("p", { class: "muted" }, note));
  populateElement(main, {}, [
    (browser || notes.length > 0) && renderSection("Latents", noteElements, browser?.element),
    renderSettings(config),
  ]);
  if (browser) enableLatentLinks(main, browser);
}

// `settingColumns` precede the metrics.
function renderRunTable(runs, nameTitle, settingColumns) {
  const metricColumns = Object.entries({ ...METRIC_TITLES, mcc: "MCC", f1: "F1" })
    .filter(([name]) => runs.some((run) => name in run.metrics))
    .map(([name, title]) => ({
      title,
      getValue: (run) => run.metrics[name],
      render: (run) => formatMetric(name, run.metrics[name]),
    }));
  const renderName = (run) =>
    html("span", { class: "run-name" }, run.link ? html("a", { href: run.link }, run.name) : run.name);
  const columns = [
    { title: nameTitle, getValue: (run) => run.name, render: renderName },
    ...settingColumns,
    ...metricColumns,
    { title: "verdict", getValue: (run) => run.verdict },
  ];
  return new SortableTable(columns, runs).element;
}

function renderComparisonReport(main, { runs, differences }) {
  const settingColumns = differences.axes.map(({ name, values }) => {
    const getValue = (run) => values[runs.indexOf(run)];
    return { title: name, getValue, render: (run) => String(getValue(run)) };
  });
  const dataNumbers = differences.axes.find(({ name }) => name === "data")?.values;
  const runLabels = runs.map(({ name }, index) => (dataNumbers ? `${name} (data ${dataNumbers[index]})` : name));
  populateElement(main, {}, [
    html("h1", {}, `${runs.length} runs`),
    renderDataWarning(differences.datasets),
    renderComparisonSection(runs, differences),
    renderSection("Runs", renderRunTable(runs, "run", settingColumns)),
    renderCombinedHealthCheck(runs),
    renderSection("Training", renderLegend(runLabels), renderChartGrid(renderTrainingCurves(runs))),
  ]);
}

// Plots each final metric against the block index, or against the row of the table if the blocks are not distinct.
function renderSiteCharts(runs) {
  const blockIndices = runs.map(({ block }) => block);
  const hasBlocks = blockIndices.every(isDefined) && new Set(blockIndices).size === runs.length;
  return Object.entries(SITE_CHART_TITLES).map(([metricName, title]) => {
    const points = runs.map(({ name, metrics }, index) =>
      ({ x: hasBlocks ? blockIndices[index] : index, y: metrics[metricName], name }));
    return renderLineChart(title, hasBlocks ? "block" : "site index", [points], { hasIntegerX: true });
  });
}

function renderSetReport(main, { runs, set: { name, metrics } }) {
  // Colors follow the order of the sites, because a set can have more members than there are distinct colors.
  const colors = createColorScale(runs.length);
  const legend = renderLegend(runs.map((run) => run.name), colors);
  const settingColumns = ["arch", "latents"].map((title) => ({ title, getValue: (run) => run.config[title] }));
  const kind = runs[0].config.target_site || runs[0].config.target ? "transcoder" : "SAE";
  populateElement(main, {}, [
    html("h1", {}, name),
    html("p", { class: "muted" }, `One ${kind} for each of ${runs.length} sites. Metrics are on held-out rows.`),
    renderMetricTiles(metrics, SET_METRIC_TITLES),
    renderSection("Across the sites", renderChartGrid(renderSiteCharts(runs))),
    renderCombinedHealthCheck(runs, "Site "),
    renderSection("Sites", renderRunTable(runs, "site", settingColumns)),
    renderSection("Training", legend, renderChartGrid(renderTrainingCurves(runs, colors))),
  ]);
}

function selectRenderer(contents) {
  if (contents.set) return renderSetReport;
  return contents.runs.length > 1 ? renderComparisonReport : renderRunReport;
}

const contents = JSON.parse(document.getElementById("data").textContent);
document.title = `${contents.set?.name ?? contents.runs.map((run) => run.name).join(", ")} · SAE report`;
await selectRenderer(contents)(document.querySelector("main"), contents);
document.body.dataset.ready = "true";
