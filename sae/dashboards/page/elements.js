// DOM construction, number formatting and the sortable table.

// Strings in `children` become text nodes and are never parsed as markup. Falsy children are skipped.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const html = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);

const range = (count) => Array.from({ length: count }, (_, index) => index);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
const isDefined = (value) => value !== null && value !== undefined && !Number.isNaN(value);
// Orders the numbers within strings by value, so that "seed 2" precedes "seed 10".
const compareNaturally = new Intl.Collator("en", { numeric: true }).compare;

const THREE_DIGIT_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const FOUR_DIGIT_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const COMPACT_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

function formatValue(value) {
  if (!isDefined(value)) return "–";
  if (typeof value !== "number") return String(value);
  if (Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  if (value !== 0 && Math.abs(value) < 1e-3) return value.toExponential(1);
  // Scores such as explained variance often differ only in the fourth digit.
  if (value > 0.9 && value < 1) return FOUR_DIGIT_FORMAT.format(value);
  return THREE_DIGIT_FORMAT.format(value);
}

const formatMetric = (name, value) =>
  name.endsWith("_fraction") && isDefined(value) ? `${formatValue(100 * value)}%` : formatValue(value);

const ROWS_PER_PAGE = 100;

// A table that sorts by any column and renders rows lazily, as it is scrolled.
// Each column has a `title`, and at least one of `getValue(item)`, the sort key, and `render(item)`, the cell content.
class SortableTable {
  constructor(columns, items, onSelect) {
    this.columns = columns;
    this.onSelect = onSelect;
    this.body = html("tbody", {});
    this.headers = columns.map((column) => this.createHeader(column));
    const table = html("table", {}, html("thead", {}, html("tr", {}, this.headers)), this.body);
    this.element = html("div", { class: "scroll" }, table);
    this.element.onscroll = () => {
      const { scrollTop, clientHeight, scrollHeight } = this.element;
      if (scrollTop + 2 * clientHeight > scrollHeight) this.appendPage();
    };
    this.setItems(items);
  }

  createHeader(column) {
    if (!column.getValue) return html("th", {}, column.title);
    const header = html("th", {}, html("button", {}, column.title));
    header.onclick = () => this.sortByColumn(column, header);
    return header;
  }

  setItems(items) {
    this.items = items;
    for (const header of this.headers) header.removeAttribute("aria-sort");
    this.body.replaceChildren();
    this.element.scrollTop = 0;
    this.appendPage();
  }

  // The first click sorts in descending order. Items without a value come last in both orders.
  sortByColumn({ getValue }, header) {
    const sign = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
    const entries = this.items.map((item) => [getValue(item), item]);
    entries.sort(([a], [b]) => isDefined(b) - isDefined(a) || sign * ((a > b) - (a < b)));
    this.setItems(entries.map(([, item]) => item));
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  }

  appendPage() {
    const start = this.body.childElementCount;
    for (const item of this.items.slice(start, start + ROWS_PER_PAGE)) {
      const cells = this.columns.map(({ getValue, render }) =>
        html("td", {}, render ? render(item) : formatValue(getValue(item))));
      const row = html("tr", {}, cells);
      if (this.onSelect) {
        row.tabIndex = 0;
        row.onclick = () => this.onSelect(item, row);
        row.onkeydown = (event) => {
          if (event.key === "Enter") row.click();
        };
      }
      this.body.append(row);
    }
  }
}

// `titles` maps a metric's name to its label. Names that `metrics` lacks are skipped.
function renderMetricTiles(metrics, titles) {
  const tiles = Object.entries(titles)
    .filter(([name]) => name in metrics)
    .map(([name, title]) =>
      html("div", {}, html("b", {}, formatMetric(name, metrics[name])), html("span", { class: "muted" }, title)));
  return html("div", { class: "tiles" }, tiles);
}

const renderLatentLinks = (latents) =>
  latents.map((latent) => [html("a", { href: `#${latent}` }, String(latent)), " "]);
