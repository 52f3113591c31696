// Renders a pair of samples as a card. Stored text is inserted only as text nodes, never as markup.

const EXCERPT_LENGTH = 260; // in characters
const STOP_REASON_LABELS = { eos: "ended by EOS", text: "ended by the stop rule", length: "at token limit" };

// Falsy children are omitted, so a caller can pass `condition && child`.
function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) element.className = className;
  for (const child of children.flat()) {
    if (child) element.append(child);
  }
  return element;
}

// Returns `text` as a list of strings and <mark> elements. `pattern` is optional.
function highlightMatches(text, pattern) {
  if (!pattern) return [text];
  const parts = [];
  let previousEnd = 0;
  for (const match of text.matchAll(pattern)) {
    parts.push(text.slice(previousEnd, match.index), createElement("mark", "", match[0]));
    previousEnd = match.index + match[0].length;
  }
  return [...parts, text.slice(previousEnd)];
}

function renderText(text, pattern) {
  const element = createElement("div", "text", highlightMatches(text, pattern));
  element.dir = "auto";
  return element;
}

function renderCollapsible(summary, ...children) {
  return createElement("details", "", createElement("summary", "", summary), ...children);
}

// Returns the end of `prompt`, which contains the question, or the text around an earlier match of `pattern`.
function getExcerpt(prompt, pattern) {
  const tailStart = Math.max(0, prompt.length - EXCERPT_LENGTH);
  const matchIndex = pattern ? prompt.search(pattern) : -1;
  const hasEarlierMatch = matchIndex >= 0 && matchIndex < tailStart;
  const start = hasEarlierMatch ? Math.max(0, matchIndex - EXCERPT_LENGTH / 4) : tailStart;
  const end = start + EXCERPT_LENGTH;
  return (start ? "…" : "") + prompt.slice(start, end) + (end < prompt.length ? "…" : "");
}

function renderPrompt(label, prompt, pattern) {
  const fullText = renderText(prompt, pattern);
  if (prompt.length <= EXCERPT_LENGTH) {
    return createElement("div", "prompt", createElement("span", "muted", label), fullText);
  }
  const summary = `${label}, ${formatCount(prompt.length)} characters`;
  const excerpt = renderText(getExcerpt(prompt, pattern), pattern);
  return createElement("div", "prompt", renderCollapsible(summary, fullText), excerpt);
}

function renderGoldAnswers(answers, pattern) {
  const answerElements = answers.map((answer) => createElement("span", "text", highlightMatches(answer, pattern)));
  return createElement("p", "gold", createElement("span", "muted", "Gold"), answerElements);
}

// If the prediction is only a part of the output, the full output follows. It is expanded if only it matches.
function renderGeneration({ prediction, output }, pattern) {
  const predictionElement = prediction.trim() ? renderText(prediction, pattern) : createElement("i", "muted", "empty");
  if (output.trim() === prediction.trim()) return predictionElement;
  const outputElement = renderCollapsible("Output before cutting", renderText(output, pattern));
  outputElement.open = Boolean(pattern) && prediction.search(pattern) < 0 && output.search(pattern) >= 0;
  return [predictionElement, outputElement];
}

function renderChoiceTable({ choices, logprobs, answers }, patterns) {
  const maxLogprob = Math.max(...logprobs);
  const rows = choices.map((choice, index) => {
    const isGold = answers.includes(choice);
    const pattern = patterns.outputs ?? (isGold ? patterns.answers : null);
    const choiceText = createElement("span", "text", highlightMatches(choice, pattern));
    return createElement(
      "tr",
      logprobs[index] === maxLogprob ? "predicted" : "",
      createElement("td", "", choiceText, isGold && createElement("span", "tag", "gold")),
      createElement("td", "numeric", logprobs[index].toFixed(2)),
    );
  });
  const header = createElement("tr", "", createElement("th", "", "Choice"), createElement("th", "numeric", "log-prob"));
  return createElement("table", "choices", header, rows);
}

function formatCount(count) {
  return count.toLocaleString("en");
}

function formatPercent(score) {
  return String(Number((100 * score).toFixed(2)));
}

// A nonzero difference that rounds to 0 at two decimals is shown in exponential notation.
function formatSignedPercent(difference) {
  const sign = difference > 0 ? "+" : "";
  const roundedPercent = Number(formatPercent(difference));
  return sign + (roundedPercent || (100 * difference).toExponential(0));
}

function renderOutputPanel(sample, label, { metric, patterns }) {
  const flags = [STOP_REASON_LABELS[sample.stop], sample.truncated && "context truncated"].filter(Boolean);
  const score = createElement("b", "", `${metric} ${formatPercent(sample.score)}`);
  return createElement(
    "section",
    "output-panel",
    createElement("h4", "", createElement("span", "", label), score),
    sample.choices ? renderChoiceTable(sample, patterns) : renderGeneration(sample, patterns.outputs),
    flags.length && createElement("p", "flags", flags.join(" · ")),
    sample.prompt_no_context && renderCollapsible("Prompt without context", renderText(sample.prompt_no_context)),
  );
}

function renderCardHeader({ sample, baseline, difference, outcome }, { metric, patterns }) {
  const outcomeLabel = difference ? `${outcome} ${formatSignedPercent(difference)}` : outcome;
  return createElement(
    "header",
    "",
    createElement("h3", "", highlightMatches(sample.id, patterns.ids)),
    baseline && createElement("span", "tag outcome", outcomeLabel),
    sample.weights?.[metric] && createElement("span", "muted", `weight ${sample.weight.toPrecision(3)}`),
  );
}

// `options` contains `metric`, the search `patterns`, and the runs' `label` and `baselineLabel`.
function renderCard(pair, options) {
  const { sample, baseline, outcome } = pair;
  const { patterns } = options;
  const hasDifferentPrompts = baseline && baseline.prompt !== sample.prompt;
  const isGeneration = !sample.choices;
  return createElement(
    "article",
    outcome,
    renderCardHeader(pair, options),
    createElement(
      "div",
      "columns",
      hasDifferentPrompts && renderPrompt("Baseline's prompt", baseline.prompt, patterns.prompts),
      renderPrompt("Prompt", sample.prompt, patterns.prompts),
    ),
    isGeneration && sample.answers.length && renderGoldAnswers(sample.answers, patterns.answers),
    createElement(
      "div",
      "columns outputs",
      baseline && renderOutputPanel(baseline, `Baseline: ${options.baselineLabel}`, options),
      renderOutputPanel(sample, options.label, options),
    ),
    isGeneration &&
      sample.reference &&
      renderCollapsible("Scored against", renderText(JSON.stringify(sample.reference, null, 2))),
  );
}
