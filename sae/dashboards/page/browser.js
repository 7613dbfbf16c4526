// The latent browser. `build_browser_data` in sae/dashboards/latent_browser.py documents its settings and arrays.

const TYPED_ARRAYS = { uint8: Uint8Array, int32: Int32Array, float32: Float32Array };
const ROW_INDEX_BASE = 2 ** 30;
const MAX_CONTEXT_LEVEL = 255;
const FREQUENT_TOKEN_COUNT = 3;
// Search ranks exact matches above substring matches, and example tokens above promoted tokens.
const EXACT_MATCH_SCORE = 100;
const SUBSTRING_MATCH_SCORE = 1;
const PROMOTED_SCORE_DIVISOR = 20;

async function decodeArray([dtype, base64]) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new TYPED_ARRAYS[dtype](await new Response(stream).arrayBuffer());
}

async function decodeArrays(encodedArrays) {
  const entries = Object.entries(encodedArrays).map(async ([name, encoded]) => [name, await decodeArray(encoded)]);
  return Object.fromEntries(await Promise.all(entries));
}

const showWhitespace = (token) => token.replaceAll("\n", "↵").replaceAll("\r", "␍").replaceAll("\t", "⇥");
const renderToken = (token) => html("code", {}, showWhitespace(token));
const renderSubsection = (title, children) => children.some(Boolean) && [html("h3", {}, title), children];

// Formats the percentile of `value` in a histogram that starts at zero, by linear interpolation within its bin.
function formatPercentile(value, counts, binWidth) {
  // The first bin may hold nearly all activations, so a value in it gets only an upper bound.
  const prefix = value < binWidth ? "≤" : "";
  const position = Math.max(value, binWidth) / binWidth;
  const countBelow = sum(counts.map((count, bin) => count * clamp(position - bin, 0, 1)));
  return `${prefix}${Math.round(100 * (countBelow / sum(counts)))}%`;
}

class LatentBrowser {
  constructor(settings, arrays, shrinkage) {
    this.settings = settings;
    this.arrays = arrays;
    this.shrinkage = shrinkage;
    this.hasText = "string_ids" in arrays;
    this.latentsByMaxValue = range(settings.latent_count).sort((a, b) => arrays.max_values[b] - arrays.max_values[a]);
    this.detailPanel = html("div", { id: "detail" });
    this.table = this.createTable();
    this.countLabel = html("p", { class: "muted", id: "count" }, `${formatValue(settings.latent_count)} latents`);
    const listPanel = html("div", {}, this.createSearchInput(), this.table.element, this.countLabel);
    this.element = html("div", { class: "browser", id: "latents" }, listPanel, this.detailPanel);
  }

  createTable() {
    const columns = [
      { title: "latent", getValue: (latent) => latent, render: String },
      this.hasText && { title: "fires on", render: (latent) => this.getFrequentTokens(latent).map(renderToken) },
      { title: "rate", getValue: (latent) => this.arrays.firing_rates[latent] },
      { title: "max", getValue: (latent) => this.arrays.max_values[latent] },
      { title: "shrinkage", getValue: (latent) => this.shrinkage[latent] },
    ];
    return new SortableTable(columns.filter(Boolean), this.latentsByMaxValue, (latent, row) => {
      this.table.body.querySelector(".selected")?.classList.remove("selected");
      row.classList.add("selected");
      location.hash = latent;
    });
  }

  createSearchInput() {
    const placeholder = this.hasText ? "Search by word, or #number" : "Search by #number";
    const input = html("input", { type: "search", id: "search", placeholder, "aria-label": placeholder });
    input.oninput = () => {
      const latents = this.searchLatents(input.value);
      this.table.setItems(latents);
      const total = formatValue(this.settings.latent_count);
      this.countLabel.textContent = `${formatValue(latents.length)} of ${total} latents`;
      if (!latents.length) return;
      this.showLatent(latents[0]);
      // Typing must not add a history entry per key, or scroll away from the input.
      history.replaceState(null, "", `#${latents[0]}`);
    };
    return input;
  }

  // Returns the row for `latent` of a flattened [latents, ...] array, or [] if the report has no such array.
  getArrayRow(name, latent) {
    const array = this.arrays[name];
    if (!array) return [];
    const rowLength = array.length / this.settings.latent_count;
    return [...array.subarray(latent * rowLength, (latent + 1) * rowLength)];
  }

  // Returns the string id of the token at which each example of `latent` fires.
  getExampleStringIds(latent) {
    if (!this.hasText) return [];
    const positions = this.getArrayRow("positions", latent).filter((position) => position >= 0);
    return positions.map((position) => this.arrays.string_ids[position]);
  }

  getFrequentTokens(latent) {
    const counts = new Map();
    for (const stringId of this.getExampleStringIds(latent)) counts.set(stringId, (counts.get(stringId) ?? 0) + 1);
    const mostFrequent = [...counts].sort((a, b) => b[1] - a[1]).slice(0, FREQUENT_TOKEN_COUNT);
    return mostFrequent.map(([stringId]) => this.settings.strings[stringId]);
  }

  // Returns a mask of the positions of the stored text whose token overlaps an occurrence of `query`.
  findMatchingPositions(query) {
    const stringIds = this.arrays.string_ids;
    this.lowerCaseStrings ??= this.settings.strings.map((string) => showWhitespace(string).toLowerCase());
    this.lowerCaseText ??= Array.from(stringIds, (stringId) => this.lowerCaseStrings[stringId]).join("");
    const mask = new Uint8Array(stringIds.length);
    let matchStart = this.lowerCaseText.indexOf(query);
    let tokenStart = 0;
    for (let position = 0; position < stringIds.length && matchStart >= 0; position++) {
      const tokenEnd = tokenStart + this.lowerCaseStrings[stringIds[position]].length;
      mask[position] = matchStart < tokenEnd;
      if (matchStart + query.length <= tokenEnd) {
        matchStart = this.lowerCaseText.indexOf(query, Math.max(matchStart + 1, tokenEnd - query.length + 1));
      }
      tokenStart = tokenEnd;
    }
    return mask;
  }

  // Returns the latents that match a word or "#index", best match first.
  searchLatents(input) {
    const query = input.trim().toLowerCase();
    if (!query) return this.latentsByMaxValue;
    if (/^#\d+$/.test(query) || !this.hasText) {
      const index = Number(query.replace("#", ""));
      return this.latentsByMaxValue.filter((latent) => latent === index);
    }
    this.normalizedStrings ??= this.settings.strings.map((string) => showWhitespace(string).trim().toLowerCase());
    const stringScores = this.normalizedStrings.map((string) => {
      if (string === query) return EXACT_MATCH_SCORE;
      return string.includes(query) ? SUBSTRING_MATCH_SCORE : 0;
    });
    const sumScores = (stringIds) => sum(stringIds.map((stringId) => stringScores[stringId]));
    const matchMask = this.findMatchingPositions(query);
    const results = this.latentsByMaxValue.map((latent) => {
      const matchCount = this.getArrayRow("positions", latent).filter((position) => matchMask[position]).length;
      const exampleScore = sumScores(this.getExampleStringIds(latent)) + SUBSTRING_MATCH_SCORE * matchCount;
      const promotedScore = sumScores(this.getArrayRow("promoted_string_ids", latent));
      return { latent, score: exampleScore + promotedScore / PROMOTED_SCORE_DIVISOR };
    });
    return results.filter(({ score }) => score).sort((a, b) => b.score - a.score).map(({ latent }) => latent);
  }

  // `example` is an index into the flattened [latents, examples] arrays.
  renderContext(latent, example) {
    const { positions, string_ids, context_levels, context_bounds, max_values } = this.arrays;
    const { context_before, context_length, strings } = this.settings;
    const offsets = range(context_length).slice(context_bounds[2 * example], context_bounds[2 * example + 1]);
    return offsets.map((offset) => {
      const attributes = { class: offset === context_before ? "peak" : "" };
      const level = context_levels[example * context_length + offset];
      if (level) {
        const fractionOfMax = level / MAX_CONTEXT_LEVEL;
        attributes.style = `background: rgb(var(--highlight) / ${0.1 + 0.75 * fractionOfMax})`;
        attributes.title = formatValue(fractionOfMax * max_values[latent]);
      }
      const stringId = string_ids[positions[example] + offset - context_before];
      return html("span", attributes, showWhitespace(strings[stringId]));
    });
  }

  formatRowIndex(example) {
    const [high, low] = this.arrays.row_indices.subarray(2 * example, 2 * example + 2);
    return `row ${(ROW_INDEX_BASE * high + low).toLocaleString("en")}`;
  }

  // Returns null for an empty slot.
  renderExample(latent, slot, labelSuffix = "") {
    const example = latent * this.settings.examples_per_latent + slot;
    if (this.arrays.positions[example] < 0) return null;
    const label = formatValue(this.arrays.values[example]) + labelSuffix;
    const content = this.hasText ? this.renderContext(latent, example) : this.formatRowIndex(example);
    return html("div", { class: "example" },
      html("span", { class: "muted" }, label),
      html("span", { class: "text" }, content));
  }

  renderNeighbors(latent) {
    const cosines = this.getArrayRow("neighbor_cosines", latent);
    return this.getArrayRow("neighbors", latent).map((neighbor, rank) => {
      const tokens = neighbor < this.settings.latent_count ? this.getFrequentTokens(neighbor) : [];
      return html("div", {}, renderLatentLinks([neighbor]), `${formatValue(cosines[rank])} `, tokens.map(renderToken));
    });
  }

  showLatent(latent) {
    const { examples_per_latent, top_example_count, row_count, strings, latent_count } = this.settings;
    if (latent >= latent_count) {
      const message = `This report has no latent ${latent}. Its latents are 0 to ${latent_count - 1}.`;
      this.detailPanel.replaceChildren(html("p", {}, message));
      return;
    }
    const counts = this.getArrayRow("histograms", latent);
    const binWidth = this.arrays.histogram_ranges[latent] / counts.length;
    const binEdges = range(counts.length + 1).map((index) => index * binWidth);
    const values = this.getArrayRow("values", latent);
    const topExamples = range(top_example_count).map((slot) => this.renderExample(latent, slot));
    const randomExamples = range(examples_per_latent).slice(top_example_count).map((slot) =>
      this.renderExample(latent, slot, ` · ${formatPercentile(values[slot], counts, binWidth)}`));
    const promotedTokens = this.getArrayRow("promoted_string_ids", latent).map((stringId) => strings[stringId]);
    const summary = `Fires on ${formatValue(sum(counts))} of ${formatValue(row_count)} rows. `
      + `Shrinkage ${formatValue(this.shrinkage[latent])}.`;
    this.detailPanel.replaceChildren(html("div", {},
      html("h2", {}, `Latent ${latent}`),
      html("p", { class: "muted" }, summary),
      renderSubsection("Top examples", topExamples),
      renderSubsection("From lower quantiles", randomExamples),
      html("div", { class: "charts", style: "margin-top: 14px" },
        renderBarChart("Activations", "value", binEdges, counts),
        html("div", {},
          renderSubsection("Nearest latents", this.renderNeighbors(latent)),
          renderSubsection("Promotes", promotedTokens.map(renderToken)),
        ),
      ),
    ));
  }
}
