// The dialog that shows the samples of a score.
// The URL fragment identifies the open score, so that links and the Back button work.

const PAGE_SIZE = 25;
const getElement = (id) => document.getElementById(id);
const viewer = getElement("viewer");
const outcomeInputs = [...getElement("outcome-filter").elements];
let currentScore = null; // `metric`, `label`, `baselineLabel` and, once the samples are loaded, `pairs`
let filteredPairs = [];
let searchPatterns = {};
let pageStartIndex = 0;

async function openScore(button) {
  const { run: runIndex, baseline: baselineIndex, metric, gainSign } = button.dataset;
  const runTemplate = getElement(`run-${runIndex}`);
  const baselineTemplate = getElement(`run-${baselineIndex}`); // null if the score has no baseline
  const score = { metric, label: runTemplate.dataset.label, baselineLabel: baselineTemplate?.dataset.label };
  currentScore = score;
  showScoreDetails(button, runTemplate, baselineTemplate);
  getElement("samples").hidden = true;
  getElement("cards").replaceChildren();
  if (!viewer.open) viewer.showModal();
  viewer.scrollTop = 0;
  const hasScore = button.classList.contains("score");
  getElement("progress").textContent = hasScore ? "Reading the samples…" : "";
  if (!hasScore) return;
  try {
    const samples = await readScoredSamples(runIndex, metric);
    const baselineSamples = baselineTemplate ? await readScoredSamples(baselineIndex, metric) : [];
    score.pairs = pairSamples(samples, baselineSamples, Number(gainSign));
    if (currentScore === score) showSamples(); // another score may have been opened while these were loading
  } catch (error) {
    getElement("progress").textContent = `The samples could not be read (${error.message}). Write the report again.`;
  }
}

function showScoreDetails(button, runTemplate, baselineTemplate) {
  const baselineSuffix = baselineTemplate ? `, against ${currentScore.baselineLabel}` : "";
  const subtitle = createElement("small", "", runTemplate.dataset.subtitle + baselineSuffix);
  getElement("viewer-title").replaceChildren(currentScore.label, " ", subtitle);
  const statisticsTemplate = button.nextElementSibling;
  const nodes = [statisticsTemplate, runTemplate].map((template) => template.content.cloneNode(true));
  if (baselineTemplate) {
    const baselineSettings = baselineTemplate.content.querySelector("details").cloneNode(true);
    baselineSettings.querySelector("summary").append(" of the baseline");
    nodes.push(baselineSettings);
  }
  getElement("score-details").replaceChildren(...nodes);
}

// Resets the controls, and shows the first page of `currentScore.pairs`.
function showSamples() {
  const hasBaseline = currentScore.pairs.some((pair) => pair.baseline);
  getElement("outcome-filter").hidden = !hasBaseline;
  getElement("order").querySelector("[value=change]").disabled = !hasBaseline;
  getElement("order").value = "stored";
  getElement("search").value = "";
  const initialFilter = currentScore.pairs.some((pair) => pair.difference) ? "changed" : "all";
  for (const input of outcomeInputs) input.checked = input.value === initialFilter;
  getElement("progress").textContent = "";
  getElement("samples").hidden = false;
  applyFilters();
}

// Applies the search, the outcome filter and the sort order, and updates the count of each outcome.
function applyFilters() {
  searchPatterns = buildSearchPatterns(getElement("search").value, getElement("scope").value);
  const matchingPairs = searchPairs(currentScore.pairs, searchPatterns);
  for (const input of outcomeInputs) {
    const outcomePairs = matchingPairs.filter((pair) => matchesOutcomeFilter(pair, input.value));
    input.nextElementSibling.textContent = formatCount(outcomePairs.length);
    if (input.checked) filteredPairs = outcomePairs.sort(PAIR_COMPARATORS[getElement("order").value]);
  }
  showPage(0);
  if (!filteredPairs.length) {
    const hint = matchingPairs.length ? ` All has ${formatCount(matchingPairs.length)}.` : "";
    getElement("range").textContent = `No such samples.${hint}`;
  }
}

function showPage(startIndex) {
  pageStartIndex = startIndex;
  const pagePairs = filteredPairs.slice(startIndex, startIndex + PAGE_SIZE);
  const cardOptions = { ...currentScore, patterns: searchPatterns };
  getElement("cards").replaceChildren(...pagePairs.map((pair) => renderCard(pair, cardOptions)));
  const rangeText = `${formatCount(startIndex + 1)} to ${formatCount(startIndex + pagePairs.length)}`;
  getElement("range").textContent = `${rangeText} of ${formatCount(filteredPairs.length)}`;
  // The `disabled` attribute would remove the keyboard focus from the button on the last page.
  getElement("previous").setAttribute("aria-disabled", startIndex === 0);
  getElement("next").setAttribute("aria-disabled", startIndex + PAGE_SIZE >= filteredPairs.length);
  if (getElement("samples").getBoundingClientRect().top < 0) getElement("samples").scrollIntoView();
}

function changePage(pageOffset) {
  const startIndex = pageStartIndex + pageOffset * PAGE_SIZE;
  if (startIndex >= 0 && startIndex < filteredPairs.length) showPage(startIndex);
}

// Returns the score button that the URL fragment identifies, or null.
function findButtonFromUrl() {
  const target = getElement(location.hash.slice(1));
  return target?.matches("button[data-run]") ? target : null;
}

function syncViewerWithUrl() {
  const button = findButtonFromUrl();
  if (button) openScore(button);
  else viewer.close();
}

document.querySelector("main").addEventListener("click", (event) => {
  const button = event.target.closest("button[data-run]");
  if (!button) return;
  history.pushState({ fromTable: true }, "", `#${button.id}`);
  openScore(button);
});
viewer.addEventListener("close", () => {
  if (viewer.open || !findButtonFromUrl()) return;
  if (history.state?.fromTable) history.back();
  else history.replaceState(null, "", "#");
});
viewer.addEventListener("click", (event) => {
  const { left, right } = viewer.getBoundingClientRect();
  const isOnBackdrop = event.target === viewer && (event.clientX < left || event.clientX > right);
  if (isOnBackdrop) viewer.close();
});
viewer.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === getElement("search")) return;
  event.preventDefault();
  getElement("search").focus();
});
getElement("close").addEventListener("click", () => viewer.close());
getElement("controls").addEventListener("input", applyFilters);
getElement("previous").addEventListener("click", () => changePage(-1));
getElement("next").addEventListener("click", () => changePage(1));
addEventListener("popstate", syncViewerWithUrl);
syncViewerWithUrl();
