"use strict";
// Everything from the data reaches the page as text nodes or attribute values, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const MAX_USERS = 6;
const MAX_FEATURES = 12;
const BLUES = [[239, 246, 252], [227, 238, 249], [192, 216, 237], [82, 157, 204], [8, 48, 107]];
const DIVERGING = [[179, 88, 6], [253, 184, 99], [250, 250, 250], [178, 171, 210], [84, 39, 136]];
// The features follow the compared users until the reader has `picked` some.
const state = { section: "", user: data.opening.users[0], picked: false, ...data.opening };
let bytes;

// Reading the packed tables

async function unpack() {
  const letters = atob(data.bytes);
  const packed = new Uint8Array(letters.length);
  for (let i = 0; i < packed.length; i++) packed[i] = letters.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function rowsOf({ starts, columns }, owner) {
  const rows = [];
  for (let index = starts[owner]; index < starts[owner + 1]; index++) {
    const row = { index };
    for (const [name, { at, width, base, scale = 1, texts }] of Object.entries(columns)) {
      let stored = 0;
      for (let k = 0; k < width; k++) stored += bytes[at + k * starts.at(-1) + index] * 256 ** k;
      row[name] = stored === 0 ? null : texts ? texts[stored + base] : (stored + base) / scale;
    }
    rows.push(row);
  }
  return rows;
}

const codesOf = (row) =>
  [row.feature, row.feature_a, row.feature_b, row.feature_c].filter((code) => code != null);
const nameOf = (row) => codesOf(row).map((code) => data.features[code]).join(" × ");
const star = (row) => (row.converged === 0 ? "*" : "");
const evidence = (row) => Math.max(row.rows, Math.round(row.expected ?? 0));

// Numbers, and the parts that the page is built from

const count = (value) => (value == null ? "" : Math.round(value).toLocaleString("en"));
const fixed = (value, digits) => (value == null ? "" : value.toFixed(digits).replace("-", "−"));
const percent = (value) => (value == null ? "" : `${Math.round(100 * value)}%`);
const signed = (value, digits = 3) => (value > 0 ? "+" : "") + fixed(value, digits);
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const $ = (selector) => document.querySelector(selector);
const present = (children) => children.flat(Infinity).filter(Boolean);
const fill = (selector, ...children) => $(selector).replaceChildren(...present(children));

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}
const el = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (...text) => el("p", { class: "note" }, text);
const segment = (share, kind = "") => el("i", { class: kind, style: `width:${100 * share}%` });
const meter = (share) =>
  share != null && [el("span", { class: "meter" }, segment(share)), el("span", { class: "share" }, percent(share))];
const effect = (value) => el("span", { class: value > 0 ? "up" : value < 0 ? "down" : "" }, signed(value));
const interval = ({ lower, upper }) => lower != null && el("small", {}, `${signed(lower, 2)} to ${signed(upper, 2)}`);
const listed = (words) => new Intl.ListFormat("en").format(words);
// A region that may scroll sideways must take the focus, or a keyboard cannot scroll it.
const scrolling = (label, child) =>
  el("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, child);

function shade(share, scale = BLUES) {
  const place = Math.min(Math.max(share, 0), 0.9999) * (scale.length - 1);
  const [low, high] = scale.slice(Math.floor(place));
  const colour = low.map((channel, i) => Math.round(channel + (high[i] - channel) * (place % 1)));
  const light = 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 118;
  return `background:rgb(${colour});color:${light ? "black" : "white"}`;
}

/** Columns are {head, cell(row), text?, style?(row)}; the first names the row. */
function table(label, columns, rows, rowClass = () => "") {
  const kind = (column, i) => (i === 0 || column.text ? "" : "number");
  const line = (row) =>
    el("tr", { class: rowClass(row) }, columns.map((column, i) => {
      const attributes = { class: kind(column, i), style: column.style?.(row) ?? "" };
      return el(i ? "td" : "th", i ? attributes : { scope: "row" }, column.cell(row));
    }));
  const head = columns.map((column, i) => el("th", { scope: "col", class: kind(column, i) }, column.head));
  const body = el("tbody", {}, rows.map(line));
  return scrolling(label, el("table", {}, el("thead", {}, el("tr", {}, head)), body));
}

/** A table that starts with its first rows, and a button for the rest. */
function longTable(first, label, columns, rows, rowClass) {
  let shown = table(label, columns, rows.slice(0, first), rowClass);
  if (rows.length <= first) return shown;
  const all = `Show all ${count(rows.length)}`;
  const button = el("button", { type: "button", class: "more", "aria-expanded": false }, all);
  button.onclick = () => {
    const open = button.getAttribute("aria-expanded") === "false";
    const next = table(label, columns, open ? rows : rows.slice(0, first), rowClass);
    shown.replaceWith(next);
    shown = next;
    button.setAttribute("aria-expanded", open);
    button.textContent = open ? `Show the first ${first}` : all;
    if (!open) button.scrollIntoView({ block: "nearest" });
  };
  return [shown, button];
}

// One user

function selections(source, noun, first) {
  const title = `${noun}s`;
  const rows = rowsOf(source, state.user);
  const seen = (row) => evidence(row) > 0;
  rows.sort((a, b) => seen(b) - seen(a) || b.matters - a.matters || Math.abs(b.effect) - Math.abs(a.effect));
  const columns = present([
    { head: noun, cell: (row) => nameOf(row) + star(row) },
    { head: "Selected", cell: (row) => percent(row.probability) },
    source.columns.coin && { head: "Coin", cell: (row) => percent(row.coin) },
    { head: "Own effect", cell: (row) => [effect(row.effect), interval(row)] },
    source.columns.total && { head: "Everyone", cell: (row) => effect(row.population) },
    source.columns.total && { head: "Total", cell: (row) => effect(row.total) },
    { head: "Rows", cell: (row) => count(row.rows) },
    source.columns.expected && { head: "Expected", cell: (row) => fixed(row.expected, 1) },
    { head: "Matters", cell: (row) => (seen(row) ? meter(row.matters) : "no evidence") },
  ]);
  const omitted = source.omitted[state.user];
  return [
    el("h3", {}, title),
    rows.length
      ? longTable(first, title, columns, rows, (row) => (seen(row) ? "" : "unseen"))
      : note("None for this user."),
    omitted && note(`To keep the file small, it leaves out this user's ${plural(omitted, `weakest ${noun.toLowerCase()}`)}.`),
  ];
}

const PLAIN = {
  baseline: "the starting score",
  user: "this user's general level",
  item: "the item's general appeal",
  "user × item": "how similar users take to it",
  network: "the network",
  sitting: "this user's usual sitting",
  scale: "bending the sum onto the rating scale",
};
const plainName = (row) => PLAIN[row.kind] ?? row.term;

/** The largest reasons for and against, among those that tell this item from another. */
function reasons(terms) {
  const telling = terms.filter((row) => !["baseline", "user", "sitting", "scale"].includes(row.kind));
  const least = Math.max(Math.abs(telling[0]?.contribution ?? 0) / 10, 0.005);
  const say = (sign, most) => listed(telling.filter((row) => sign * row.contribution >= least)
    .slice(0, most).map((row) => `${plainName(row)} (${signed(row.contribution, 2)})`));
  const [up, down] = [say(1, 3), say(-1, 2)];
  return [up ? `Raised most by ${up}.` : "Nothing about this item raises it.", down && ` Lowered by ${down}.`];
}

/** Why a model of ratings lists an item: it is likely to be chosen, and then to be liked. */
function chances({ index, like, one_in }) {
  const leads = rowsOf(data.because, index);
  const rated = leads.filter((row) => row.kind === "history").map((row) => row.term.replace("rated ", ""));
  const why = [rated.length && `they rated ${listed(rated)}`, rated.length < leads.length && "it is popular"];
  const next = `The chance that it is their next choice is about 1 in ${count(+one_in.toPrecision(2))}`;
  return el("p", { class: "lead" }, `Listed because ${present(why).join(", and ")}. `,
    `${next}, and that they would then like it, ${percent(Math.min(like, 0.99))}.`);
}

function explanation({ index, score, title }) {
  const terms = rowsOf(data.terms, index);
  if (!terms.length) return note("The report holds no explanation of this score.");
  terms.sort((a, b) => Math.abs(b.contribution) - Math.abs(a.contribution));
  const lead = el("p", { class: "lead" }, data.because && "The predicted rating: ", reasons(terms));
  const omitted = data.terms.omitted[index];
  const rest = Math.round(1000 * terms.reduce((sum, term) => sum - term.contribution, score));
  if (omitted || rest) {
    // Rounding moves each number by half a thousandth at most; a wider gap is not rounding.
    const gap = Math.abs(rest) <= (terms.length + 1) / 2 ? "Rounding" : "Not itemised";
    terms.push({ term: omitted ? plural(omitted, "smaller term") : gap, contribution: rest / 1000 });
  }
  terms.push({ term: "Score", total: true });
  const columns = [
    { head: "Term", cell: plainName },
    { head: "Selected", cell: (row) => percent(row.probability) },
    { head: "Everyone", cell: (row) => effect(row.population) },
    { head: "This user", cell: (row) => row.population != null && effect(Math.round(1000 * (row.contribution - row.population)) / 1000) },
    { head: "Adds", cell: (row) => (row.total ? fixed(score, 3) : effect(row.contribution)) },
  ];
  return [lead, table(`Why ${title}`, columns, terms, (row) => (row.total ? "total" : ""))];
}

function showUser(user) {
  state.user = (user + data.users.length) % data.users.length;
  fill("#user-name", `User ${data.users[state.user]}`);
  fill("#find output");
  remember();
  fill("#features", selections(data.inclusion, "Feature", 10));
  fill("#pairs", selections(data.pairs, "Pair", 8));
  fill("#triples", data.triples && selections(data.triples, "Triple", 5));
  const items = rowsOf(data.recommendations, state.user).map((item, i) =>
    el("details", i ? {} : { open: "" },
      el("summary", {},
        el("span", { class: "title" }, `${item.rank}. ${item.title}`),
        el("span", { class: "number" }, fixed(item.score, 3))),
      data.because && chances(item),
      explanation(item)));
  const order = data.because && note("In order of the chance that they choose an item and like it. The number is the predicted rating.");
  fill("#recommendations", items.length ? [order, items] : note("None for this user."));
  const groups = data.membership ? rowsOf(data.membership, state.user) : [];
  const likely = groups.filter((row) => row.probability > 0).sort((a, b) => b.probability - a.probability);
  $("#membership").hidden = !likely.length;
  fill("#membership", "Belongs to ", likely.map((row) => `group ${row.group} (${percent(row.probability)})`).join(", "), ".");
}

/** Call `found` with the user whose id is typed in the form; it may return a complaint. */
function finder(form, found) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const typed = form.elements.user.value;
    const folded = (text) => text.trim().toLowerCase();
    let user = data.users.indexOf(typed);
    if (user < 0) user = data.users.findIndex((id) => folded(id) === folded(typed));
    const complaint = user < 0 ? `This report holds no user “${typed}”.` : found(user);
    form.querySelector("output").textContent = complaint ?? "";
    if (!complaint) form.elements.user.value = "";
  };
}

// Users and priors side by side

const weighted = (row) => row.probability * row.effect;

/** A user's features and pairs among the compared features, by their place in the square. */
function cellsOf({ inclusion, pairs }, user) {
  const rows = [...rowsOf(inclusion, user), ...rowsOf(pairs, user)]
    .filter((row) => codesOf(row).every((code) => state.features.includes(code)));
  return new Map(rows.map((row) => [placeOf(...codesOf(row)), row]));
}
const placeOf = (a, b = a) => Math.min(a, b) * data.features.length + Math.max(a, b);

/** Probabilities, and beneath them effects on a scale from −limit to +limit. */
function panel(fit, user, limit, context = "") {
  const cells = cellsOf(fit, user);
  const name = `User ${data.users[user]}`;
  const label = (scope, code) => el("th", { scope, title: data.features[code] }, el("span", {}, data.features[code]));
  const rowsText = (row) => count(row.rows) + (row.expected == null ? "" : `/${count(row.expected)}`);
  const square = (kind, caption, style, content) => {
    const cell = (a, b) => {
      const row = cells.get(placeOf(a, b));
      const own = a === b ? "own" : "";
      if (!row || !evidence(row)) {
        const why = !row && fit.pairs.omitted[user] ? "no evidence, or left out" : "no evidence";
        return el("td", { class: `none ${own}`, title: why }, el("span", { class: "spoken" }, why));
      }
      const title = `${nameOf(row)}: selected ${percent(row.probability)}, effect when on ${signed(row.effect)}, rows ${rowsText(row)}`;
      const thin = evidence(row) < data.enoughRows ? "thin" : "";
      return el("td", { class: `${own} ${thin}`.trim(), style: style(row), title }, content(row));
    };
    return scrolling(caption + context, el("table", { class: `heat ${kind}` },
      el("caption", {}, caption),
      el("thead", {}, el("tr", {}, el("td", {}), state.features.map((code) => label("col", code)))),
      el("tbody", {}, state.features.map((a) => el("tr", {}, label("row", a), state.features.map((b) => cell(a, b)))))));
  };
  const matters = [...cells.values()].some((row) => row.feature == null && row.matters > 0.5);
  return el("div", { class: "panel" },
    square("", name, (row) => shade(row.probability),
      (row) => [el("b", {}, percent(row.probability) + star(row)), " ", el("span", {}, rowsText(row))]),
    square("effects", `${name}: effects`, (row) => shade(0.5 + weighted(row) / limit / 2, DIVERGING),
      (row) => (Math.abs(weighted(row)) < 0.005 ? "0.00" : signed(weighted(row), 2)) + star(row)),
    !matters && state.features.length > 1 && note("No pair of these features matters to this user."));
}

function key(fits, limit) {
  const swatch = (kind, style = "") => el("span", { class: `swatch ${kind}`, style });
  const ramp = (scale) => swatch("ramp", `background:linear-gradient(90deg,${scale.map((colour) => `rgb(${colour})`)})`);
  const cut = fits.some(({ pairs }) => state.users.some((user) => pairs.omitted[user]));
  const rows = data.inclusion.columns.expected ? "rows chosen / expected" : "rows";
  return [
    ["Selected: 0%", ramp(BLUES), `100%, over the ${rows}`],
    [`Own effect × probability: ${signed(-limit, 2)}`, ramp(DIVERGING), signed(limit, 2)],
    [swatch("own"), "a feature; the rest are pairs"],
    [swatch("thin", shade(0.8)), `under ${data.enoughRows} rows`],
    ["* the sampler's chains disagree"],
    [swatch("none"), cut ? "no evidence, or a weak pair left out to keep the file small" : "no evidence"],
  ].map((parts) => el("span", {}, parts));
}

/** The features that matter most to the compared users; of equals, those with most evidence. */
function follow() {
  const worth = data.features.map(() => 0);
  for (const row of state.users.flatMap((user) => rowsOf(data.inclusion, user))) {
    worth[row.feature] += ((row.matters + 0.05) * evidence(row)) / (evidence(row) + 10);
  }
  state.features = [...worth.keys()].sort((a, b) => worth[b] - worth[a]).slice(0, data.opening.features.length);
}

function compare(users) {
  state.users = users;
  if (!state.picked) follow();
  showComparison();
}

function showComparison() {
  const remove = (user) => {
    compare(state.users.filter((other) => other !== user));
    fill("#add output");
    $("#add input").focus();
  };
  fill("#compared", state.users.map((user) => {
    const attributes = { type: "button", "aria-label": `Remove user ${data.users[user]}` };
    return el("button", { ...attributes, onclick: () => remove(user) }, `${data.users[user]} ✕`);
  }));
  document.querySelectorAll("#choices input").forEach((box, code) => (box.checked = state.features.includes(code)));
  const shown = [data, ...data.priors].flatMap((fit) => state.users.flatMap((user) => [...cellsOf(fit, user).values()]));
  // Never so narrow that a negligible effect would fill the scale.
  const limit = Math.max(3 * data.negligible, ...shown.filter(evidence).map((row) => Math.abs(weighted(row))));
  const panels = (fit, context) =>
    state.users.length && state.features.length
      ? state.users.map((user) => panel(fit, user, limit, context))
      : note("Choose at least one user and one feature.");
  fill("#panels", panels(data));
  fill("#compare .key", key([data], limit));
  fill("#prior-panels", data.priors.length && [
    note("The users and features are those chosen under ", el("a", { href: "#compare" }, "Side by side"), "."),
    data.priors.map((fit) => [el("h3", {}, fit.label), el("div", { class: "panels" }, panels(fit, `, ${fit.label}`))]),
    el("div", { class: "key" }, key(data.priors, limit)),
  ]);
  remember();
}

function addUser(user) {
  if (state.users.includes(user)) return `User ${data.users[user]} is already shown.`;
  if (state.users.length >= MAX_USERS) return `Up to ${MAX_USERS} users fit: remove one first.`;
  compare([...state.users, user]);
}

function choice(name, code) {
  const box = el("input", { type: "checkbox" });
  box.onchange = () => {
    const full = box.checked && state.features.length >= MAX_FEATURES;
    fill("#too-many", full && `Up to ${MAX_FEATURES} features fit: untick one first.`);
    if (full) box.checked = false;
    state.picked = true;
    state.features = box.checked ? [...state.features, code] : state.features.filter((other) => other !== code);
    showComparison();
  };
  return el("label", {}, box, " ", name);
}

// The population and the fit

function showReach() {
  const rows = data.reach.filter((row) => row.known);
  const top = (worth, say) => listed(rows.filter((row) => worth(row) > 0).sort((a, b) => worth(b) - worth(a)).slice(0, 3).map(say));
  const shared = (sign) => top((row) => (row[sign > 0 ? "population_lower" : "population_upper"] ?? row.population) * sign - data.negligible / 2, (row) => `${row.feature} (${signed(row.population, 2)})`);
  const differing = top((row) => (row.up + row.down) / (row.users + 10), (row) => row.feature);
  fill("#reach-lead",
    shared(1) && `For everyone, scores are raised most by ${shared(1)}. `,
    shared(-1) && `For everyone, they are lowered most by ${shared(-1)}. `,
    differing ? `Users differ most on ${differing}.` : "No user clearly differs from the rest on any feature.");
  const sample = (kind) => el("span", { class: "meter sample" }, segment(1, kind));
  fill("#reach-rule",
    `A feature is judged on this report's users who have ${data.enoughRows} or more rows of evidence on it. `,
    "Everyone is its effect on the scores of a user with no taste of their own. Personal is the mean of what these users' tastes add, and Total the two together; ",
    "the total raises some users' scores and lowers others'. ",
    "Differ is the share whose own effect more likely than not matters:",
    sample("up"), "above everyone's", sample("down"), "below it");
  const bar = (row) => el("span", { class: "meter wide" }, segment(row.up / row.users), segment(row.down / row.users, "down"));
  const columns = [
    { head: "Feature", cell: (row) => row.feature },
    { head: "Everyone", cell: (row) => effect(row.population) },
    { head: "Personal", cell: (row) => effect(row.total - row.population) },
    { head: "Total", cell: (row) => effect(row.total) },
    { head: "Raises for", cell: (row) => count(row.raises) },
    { head: "Lowers for", cell: (row) => count(row.lowers) },
    { head: "Of users", cell: (row) => count(row.users) },
    { head: "Differ", cell: (row) => [bar(row), percent((row.up + row.down) / row.users)], text: true },
  ];
  const unknown = data.reach.filter((row) => !row.known).map((row) => row.feature);
  fill("#reach", rows.length && longTable(15, "Features", columns, rows),
    unknown.length && el("div", { id: "reach-unknown" }, el("h3", {}, "Too few users have evidence to say"), note(unknown.join(" · "))));
}

function showGroups() {
  const sizes = new Map(data.rates.map((row) => [row.group, row.users]));
  const features = new Map(data.rates.map((row) => [row.feature, new Map()]));
  for (const row of data.rates) features.get(row.feature).set(row.group, row.rate);
  const total = (rates, f) => [...rates].reduce((sum, [group, rate]) => sum + sizes.get(group) * f(rate), 0);
  const rows = [...features].map(([feature, rates]) => {
    const mean = total(rates, (rate) => rate) / (total(rates, () => 1) || 1);
    return { feature, rates, spread: total(rates, (rate) => (rate - mean) ** 2) };
  });
  const columns = [...sizes].map(([group, size]) => ({
    head: [`Group ${group} `, el("br", {}), plural(Math.round(size), "user")],
    cell: (row) => percent(row.rates.get(group)),
    style: (row) => shade(row.rates.get(group) ?? 0),
  }));
  columns.unshift({ head: "Feature", cell: (row) => row.feature });
  fill("#rates", longTable(12, "Groups", columns, rows.sort((a, b) => b.spread - a.spread)));
}

function curve(title, column) {
  const points = data.curves.epochs.filter((row) => row[column] != null);
  if (!points.length) return null;
  const values = points.map((row) => row[column]);
  const [first, last] = [points[0], points.at(-1)];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const x = (row) => 56 + (330 * (row.epoch - first.epoch)) / (last.epoch - first.epoch || 1);
  const y = (value) => 150 - (138 * (value - low)) / (high - low || 1);
  const best = points.find((row) => row.epoch === data.curves.best);
  const marked = best ?? last;
  const said = `${best ? "Kept" : "Last"}: epoch ${marked.epoch}, at ${fixed(marked[column], 3)}.`;
  const attributes = { viewBox: "0 0 400 178", role: "img", "aria-label": `${title} by epoch. ${said}` };
  return el("figure", {}, el("figcaption", {}, title),
    svg("svg", attributes,
      [low, (low + high) / 2, high].map((value) => [
        svg("line", { x1: 56, x2: 386, y1: y(value), y2: y(value) }),
        svg("text", { x: 50, y: y(value) + 4, "text-anchor": "end" }, fixed(value, 3)),
      ]),
      svg("text", { x: 56, y: 170 }, `epoch ${first.epoch}`),
      svg("text", { x: 386, y: 170, "text-anchor": "end" }, `${last.epoch}`),
      svg("polyline", { points: points.map((row) => `${x(row)},${y(row[column])}`).join(" ") }),
      svg("circle", { cx: x(marked), cy: y(marked[column]), r: 4 })),
    note(said));
}

function showFit() {
  const words = { ok: "✓ OK. ", warning: "⚠ Warning. ", verdict: "What can be relied on: " };
  fill("#health", data.health.map(([level, text]) => el("li", { class: level }, el("b", {}, words[level]), text)));
  const warnings = data.health.filter(([level]) => level === "warning").length;
  fill("#alert", warnings && ["⚠ ", el("a", { href: "#fit" }, `${plural(warnings, "warning")} about this fit`)]);
  if (data.curves) {
    fill("#curves", curve("ELBO per row", "elbo"), curve(`Validation ${data.curves.metric}`, "validation"));
  }
}

// The view is kept in the address, so that it survives a reload and can be linked to

function remember() {
  const view = new URLSearchParams({ user: data.users[state.user] });
  for (const user of state.users) view.append("compare", data.users[user]);
  for (const code of state.features) view.append(state.picked ? "feature" : "shown", data.features[code]);
  history.replaceState(null, "", `#${state.section}?${view}`);
}

function recall() {
  const [section, query = ""] = location.hash.slice(1).split("?");
  const view = new URLSearchParams(query);
  const codes = (name, names) => [...new Set(view.getAll(name))].map((text) => names.indexOf(text)).filter((code) => code >= 0);
  state.section = section;
  if (query) {
    state.user = codes("user", data.users)[0] ?? state.user;
    state.users = codes("compare", data.users).slice(0, MAX_USERS);
    state.picked = view.has("feature");
    state.features = codes(state.picked ? "feature" : "shown", data.features).slice(0, MAX_FEATURES);
    if (!state.features.length) follow();
  }
  showUser(state.user);
  showComparison();
  if (query) document.getElementById(section)?.scrollIntoView();
}

async function start() {
  fill("#alert");
  bytes = await unpack();
  fill("#summary", data.summary.map(([label, text]) => el("div", {}, el("dt", {}, label), el("dd", {}, text))));
  fill("#held", data.users.length < data.totalUsers
    ? `This report holds ${count(data.users.length)} of ${plural(data.totalUsers, "user")}${data.held ? `: ${data.held.replace(/\.$/, "")}` : ""}.`
    : `This report holds every user (${count(data.users.length)}).`);
  build($("#user-ids"), {}, data.users.map((id) => el("option", { value: id })));
  finder($("#find"), showUser);
  finder($("#add"), addUser);
  $("#previous").onclick = () => showUser(state.user - 1);
  $("#next").onclick = () => showUser(state.user + 1);
  fill("#choices", data.features.map(choice));
  $("#follow").onclick = () => {
    state.picked = false;
    compare(state.users);
  };
  showReach();
  showFit();
  if (data.rates) showGroups();
  if (data.comparison) {
    const { head, numeric, rows } = data.comparison;
    const columns = head.map((name, i) => ({ head: name, cell: (row) => row[i], text: !numeric[i] }));
    fill("#comparison", table("Comparison of priors", columns, rows));
  }
  for (const [id, shown] of [["groups", data.rates], ["priors", data.priors.length || data.comparison]]) {
    $(`#${id}`).hidden = $(`nav [href="#${id}"]`).hidden = !shown;
  }
  $("main").hidden = false;
  recall();
  onhashchange = recall;
}

start().catch((error) => {
  fill("#alert", `The report could not be opened; it needs a browser from 2023 or later. ${error}`);
  throw error;
});
