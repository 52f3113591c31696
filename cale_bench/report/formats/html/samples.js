// Decompresses the blocks that compression.py writes, and pairs, searches and sorts their samples.

const sharedValues = new Map(); // by value index
const loadedBlockIndices = new Set();

async function decompressBlock(elementId) {
  const binary = atob(document.getElementById(elementId).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

async function loadSharedBlock(blockIndex) {
  if (loadedBlockIndices.has(blockIndex)) return;
  const { start, values } = await decompressBlock(`shared-block-${blockIndex}`);
  values.forEach((value, offset) => sharedValues.set(start + offset, value));
  loadedBlockIndices.add(blockIndex);
}

async function readSamples(runIndex) {
  const block = await decompressBlock(`run-block-${runIndex}`);
  const { sharedBlockIndices, sharedFields, indexDeltas, perRunFields, perRunValues } = block;
  await Promise.all(sharedBlockIndices.map(loadSharedBlock));
  const valueIndices = sharedFields.map(() => 0); // the cumulative sum of each field's deltas
  return Array.from({ length: perRunValues.length / perRunFields.length }, (_, rowIndex) => {
    const sample = {};
    perRunFields.forEach((name, fieldIndex) => {
      sample[name] = perRunValues[rowIndex * perRunFields.length + fieldIndex];
    });
    sharedFields.forEach((name, fieldIndex) => {
      valueIndices[fieldIndex] += indexDeltas[rowIndex * sharedFields.length + fieldIndex];
      sample[name] = sharedValues.get(valueIndices[fieldIndex]);
    });
    return sample;
  });
}

// Adds to each sample its `score` on `metric`, and its `weight`, normalized to a mean of 1.
async function readScoredSamples(runIndex, metric) {
  const samples = await readSamples(runIndex);
  const getWeight = (sample) => sample.weights?.[metric] ?? 1;
  const meanWeight = samples.reduce((sum, sample) => sum + getWeight(sample), 0) / samples.length;
  return samples.map((sample) => ({
    ...sample,
    score: sample.scores[metric],
    weight: getWeight(sample) / meanWeight,
  }));
}

// Pairs each sample with the baseline sample that has the same id, if there is one.
// `gainSign` is -1 if a lower score is better, and 1 otherwise.
function pairSamples(samples, baselineSamples, gainSign) {
  const baselineById = new Map(baselineSamples.map((sample) => [sample.id, sample]));
  return samples.map((sample) => {
    const baseline = baselineById.get(sample.id);
    if (!baseline) return { sample, baseline, difference: 0, outcome: "unpaired" };
    const difference = sample.score - baseline.score;
    return { sample, baseline, difference, outcome: getOutcome(difference * gainSign) };
  });
}

function getOutcome(gain) {
  if (!gain) return "same";
  return gain > 0 ? "fixed" : "broken";
}

// `filter` is an outcome, "changed" or "all".
function matchesOutcomeFilter(pair, filter) {
  return filter === "all" || filter === pair.outcome || (filter === "changed" && pair.difference !== 0);
}

// By search scope, a function that returns the texts of a sample in that scope.
const TEXT_GETTERS = {
  outputs: (sample) => sample.choices ?? [sample.prediction, sample.output],
  answers: (sample) => sample.answers,
  ids: (sample) => [sample.id],
  prompts: (sample) => [sample.prompt],
};

// Returns a literal, case-insensitive pattern by scope name. Scopes that are not searched are omitted.
function buildSearchPatterns(query, selectedScope) {
  if (!query) return {};
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  const scopes = selectedScope === "all" ? Object.keys(TEXT_GETTERS) : [selectedScope];
  return Object.fromEntries(scopes.map((scope) => [scope, pattern]));
}

// Returns the pairs in which the sample or its baseline matches one of `patterns`.
function searchPairs(pairs, patterns) {
  const searches = Object.entries(patterns);
  if (!searches.length) return pairs;
  const hasMatch = (sample) =>
    searches.some(([scope, pattern]) => TEXT_GETTERS[scope](sample).some((text) => text.search(pattern) >= 0));
  return pairs.filter(({ sample, baseline }) => hasMatch(sample) || (baseline && hasMatch(baseline)));
}

// By value of the #order menu, a comparator of two pairs.
const PAIR_COMPARATORS = {
  stored: () => 0,
  change: (first, second) => Math.abs(second.difference) - Math.abs(first.difference),
  lowest: (first, second) => first.sample.score - second.sample.score,
  highest: (first, second) => second.sample.score - first.sample.score,
};
