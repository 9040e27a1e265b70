"use strict";
// Everything from the data reaches the page as text nodes or attribute values, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const MAX_USERS = 6;
const MAX_FEATURES = 12;
const FEW = 3; // rows
const MOST_NAMED = 12; // in one sentence
const APART = 0.15; // between a group's rate and the others'
const SURE = 0.8; // of belonging to a group
const BLUES = [[239, 246, 252], [227, 238, 249], [192, 216, 237], [82, 157, 204], [8, 48, 107]];
const DIVERGING = [[179, 88, 6], [253, 184, 99], [250, 250, 250], [178, 171, 210], [84, 39, 136]];
// The features follow the compared users until the reader has `picked` some.
// `unknown` is a user whom a link asks for in vain, and `toggled` names what they opened or closed.
const state = { user: data.opening.users[0] ?? 0, unknown: null, picked: false, toggled: new Set(), ...data.opening };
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
const star = (row) => (row.converged === 0 ? "*" : "") + (row.contradicted ? "†" : "");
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
// Packed effects are by steps. A choice study shows a number's for one of its own units.
const unitOf = (row) => codesOf(row).reduce((unit, code) => unit * (data.offers?.units[code] ?? 1), 1);
const finer = (unit) => Math.max(Math.round(Math.log10(unit)), 0); // the decimals that a small slope needs
const worth = (value, row, digits = 3) => (value == null ? "" : signed(value / unitOf(row), digits + finer(unitOf(row))));
const effect = (value, row = {}) => el("span", { class: value > 0 ? "up" : value < 0 ? "down" : "" }, worth(value, row));
const interval = (row) => row.lower != null && el("small", {}, `${worth(row.lower, row, 2)} to ${worth(row.upper, row, 2)}`);
/** A row of the population's tables, which are by name and in units, as a packed one. */
function packed({ feature: name }, value, lower, upper) {
  const whole = data.features.indexOf(name);
  const [feature, feature_a] = whole < 0 ? name.split(" × ").map((part) => data.features.indexOf(part)) : [whole];
  const inSteps = (x) => x && x * unitOf({ feature, feature_a });
  return { feature, feature_a, value: inSteps(value), lower: inSteps(lower), upper: inSteps(upper) };
}
const estimate = (row) => [effect(row.value, row), interval(row)];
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

/** Columns are {head, cell(row), text?, minor?, style?(row)}; the first names the row.
 * A narrow window has no room for the minor ones. */
function table(label, columns, rows, rowClass = () => "") {
  const kind = (column, i) => (i === 0 || column.text ? "" : "number") + (column.minor ? " minor" : "");
  const line = (row) =>
    el("tr", { class: rowClass(row) }, columns.map((column, i) => {
      const attributes = { class: kind(column, i), style: column.style?.(row) ?? "" };
      return el(i ? "td" : "th", i ? attributes : { scope: "row" }, column.cell(row));
    }));
  const head = columns.map((column, i) => el("th", { scope: "col", class: kind(column, i) }, column.head));
  const body = el("tbody", {}, rows.map(line));
  return scrolling(label, el("table", {}, el("thead", {}, el("tr", {}, head)), body));
}

function toggle(name, on) {
  state.toggled[on ? "add" : "delete"](name);
  remember();
}

/** Make the address keep whether a <details> is as it `usually` is. */
function kept(details, name, usually = false) {
  details.open = usually !== state.toggled.has(name);
  details.ontoggle = () => details.isConnected && toggle(name, details.open !== usually);
  return details;
}

/** A table that starts with its first rows, and a button for the rest. */
function longTable(first, label, columns, rows, rowClass) {
  if (rows.length <= first) return table(label, columns, rows, rowClass);
  const [holder, button] = [el("div", {}), el("button", { type: "button", class: "more" })];
  const draw = () => {
    const open = state.toggled.has(label);
    holder.replaceChildren(table(label, columns, open ? rows : rows.slice(0, first), rowClass));
    button.setAttribute("aria-expanded", open);
    button.textContent = open ? `Show the first ${first}` : `Show all ${count(rows.length)}`;
  };
  button.onclick = () => {
    toggle(label, !state.toggled.has(label));
    draw();
    if (!state.toggled.has(label)) button.scrollIntoView({ block: "nearest" });
  };
  draw();
  return [holder, button];
}

// One user

/** 3 with enough rows, or with a few that make it likely; 2 with a few; 1 with one or two. */
function support(row) {
  const rows = evidence(row);
  return rows >= data.enoughRows || (rows >= FEW && row.matters > 0.5) ? 3 : rows >= FEW ? 2 : Math.sign(rows);
}

function selections(source, noun, first) {
  const title = `${noun}s`;
  const rows = rowsOf(source, state.user);
  rows.sort((a, b) => support(b) - support(a) || b.matters - a.matters || Math.abs(b.effect) - Math.abs(a.effect));
  const columns = present([
    { head: noun, cell: (row) => nameOf(row) + star(row) },
    { head: data.offers ? "Attends" : "Selected", cell: (row) => percent(row.probability), minor: !!source.columns.total },
    source.columns.coin && { head: "Coin", cell: (row) => percent(row.coin), minor: true },
    { head: data.offers ? "Worth if so" : "Own effect", cell: (row) => [effect(row.effect, row), interval(row)] },
    source.columns.total && { head: "Everyone", cell: (row) => effect(row.population, row) },
    source.columns.total && { head: "Total", cell: (row) => effect(row.total, row) },
    { head: "Rows", cell: (row) => count(row.rows) },
    source.columns.expected && { head: "Expected", cell: (row) => fixed(row.expected, 1), minor: true },
    { head: "Matters", cell: (row) => (support(row) ? meter(row.matters) : "no evidence") },
  ]);
  const omitted = source.omitted[state.user];
  return [
    el("h3", {}, title),
    rows.length
      ? longTable(first, title, columns, rows, (row) => (support(row) < 3 ? "weak" : ""))
      : note("None for this user."),
    omitted && note(`To keep the file small, it leaves out this user's ${plural(omitted, `weakest ${noun.toLowerCase()}`)}.`),
  ];
}

function discoveries() {
  const found = present([data.inclusion, data.pairs, data.triples]).flatMap((source) => rowsOf(source, state.user))
    .filter((row) => row.discovery).sort((a, b) => b.matters - a.matters);
  if (!found.length) return "No taste of this user's is sure enough to be a discovery.";
  const against = (row) => (row.contradicted ? ", but their held-out rows contradict it" : "");
  return `Discoveries: ${listed(found.map((row) => `${nameOf(row)}${star(row)} (${worth(row.effect, row, 2)}${against(row)})`))}.`;
}

function ignored() {
  const rows = rowsOf(data.inclusion, state.user).filter((row) => row.probability < data.offers.ignores);
  const attribute = (row) => data.offers.worths.find((one) => one.feature === nameOf(row)).attribute;
  return rows.length && ` They most likely ignore ${listed([...new Set(rows.map(attribute))])}.`;
}

const PLAIN = {
  baseline: "the average score",
  user: "their general level",
  item: "the item's general appeal",
  "user × item": "how similar users take to it",
  scale: "keeping the score on the rating scale",
  trend: "its recent popularity",
  popularity: "its popularity",
};
const TASTES = ["feature", "pair", "triple"];
function plainName({ kind, term }) {
  if (kind === "history") return term.startsWith("chose ") ? `their having chosen ${term.slice(6)}` : `their ${term}`;
  return PLAIN[kind] ?? (TASTES.includes(kind) ? `their own view of ${term}` : term);
}

/** The largest parts for and against, and any taste that the item's reason names. */
function reasons(terms, reason) {
  const parts = terms.filter((row) => row.kind !== "baseline" && row.kind !== "scale");
  const least = Math.max(Math.abs(parts[0]?.contribution ?? 0) / 10, 0.005);
  const cited = (row) => row.kind === "feature" && /favour (?:a higher |a lower )?(.*?)(?:; and it is on the rise)?$/.exec(reason)?.[1] === row.term;
  const say = (sign) => listed(parts.filter((row) => sign * row.contribution > 0)
    .filter((row, place) => (place < 3 && Math.abs(row.contribution) >= least) || cited(row))
    .map((row) => `${plainName(row)} (${signed(row.contribution, 2)})`));
  const [up, down] = [say(1), say(-1)];
  return [up ? `Raised most by ${up}.` : "Nothing raises it above the average.", down && ` Lowered most by ${down}.`];
}

/** The list's own reason; and for ratings, the two chances that order it. */
function listing({ reason, like, one_in }) {
  const chances = one_in != null && ` The chance that it is their next choice is about 1 in ${count(+one_in.toPrecision(2))},`
    + ` and that they would then like it, ${percent(Math.min(like, 0.99))}.`;
  return (reason || chances) && el("p", { class: "lead reason" }, reason && `The reason given to them: “${reason}”.`, chances);
}

function explanation({ index, score, title, reason }) {
  const terms = rowsOf(data.terms, index);
  if (!terms.length) return note("The report holds no explanation of this score.");
  const size = (row) => (row.kind === "baseline" ? Number.MAX_VALUE : Math.abs(row.contribution));
  terms.sort((a, b) => size(b) - size(a));
  const lead = el("p", { class: "lead parts" }, reasons(terms, reason));
  const omitted = data.terms.omitted[index];
  const rest = Math.round(1000 * terms.reduce((sum, term) => sum - term.contribution, score));
  if (omitted || rest) {
    // Rounding moves each number by half a thousandth at most; a wider gap is not rounding.
    const gap = Math.abs(rest) <= (terms.length + 1) / 2 ? "Rounding" : "Not itemised";
    terms.push({ term: omitted ? plural(omitted, "smaller term") : gap, contribution: rest / 1000 });
  }
  terms.push({ term: "Score", total: true });
  const columns = present([
    { head: "Term", cell: plainName },
    data.terms.columns.probability && { head: "Selected", cell: (row) => percent(row.probability) },
    { head: "Adds", cell: (row) => (row.total ? fixed(score, 3) : effect(row.contribution)) },
  ]);
  return [lead, table(`Why ${title}`, columns, terms, (row) => (row.total ? "total" : ""))];
}

function showUser(user) {
  state.user = (user + data.users.length) % data.users.length;
  state.unknown = null;
  $("#user").className = "";
  fill("#user-name", `User ${data.users[state.user]}`);
  fill("#find output");
  remember();
  fill("#found", data.features.length && discoveries(), data.offers && ignored());
  fill("#features", selections(data.inclusion, "Feature", 10));
  fill("#pairs", selections(data.pairs, "Pair", 8));
  fill("#triples", data.triples && selections(data.triples, "Triple", 5));
  const items = rowsOf(data.recommendations, state.user).map((item, i) =>
    kept(el("details", {},
      el("summary", {},
        el("span", { class: "title" }, `${item.rank}. ${item.title}`),
        el("span", { class: "number" }, fixed(item.score, 3))),
      listing(item),
      explanation(item)), `item ${item.rank}`, !i));
  const order = note(`Items that they have not had${data.heldOut ? ", in the training rows or the held-out ones" : ""}.`,
    data.liked != null && ` They are in order of the chance that the user chooses one and likes it, which means a rating of ${+data.liked.toPrecision(3)} or more. The number is the predicted rating.`,
    data.byGuide && " Scores are from the variational fit, so a view in them can differ from the tables' figures for that feature, which are the surer.");
  fill("#recommendations", items.length ? [order, items] : note("None for this user."));
  const groups = data.membership ? rowsOf(data.membership, state.user) : [];
  const likely = groups.filter((row) => row.probability > 0).sort((a, b) => b.probability - a.probability);
  $("#membership").hidden = !likely.length;
  fill("#membership", "Belongs to ", likely.map((row) => `group ${row.group} (${percent(row.probability)})`).join(", "), ".");
}

const noUser = (id) => `This report holds no user “${id}”.`;

function showUnknown(id) {
  state.unknown = id;
  $("#user").className = "unknown";
  fill("#user-name", noUser(id));
}

/** Call `found` with the user whose id is typed in the form; it may return a complaint. */
function finder(form, found) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const typed = form.elements.user.value;
    const folded = (text) => text.trim().toLowerCase();
    let user = data.users.indexOf(typed);
    if (user < 0) user = data.users.findIndex((id) => folded(id) === folded(typed));
    const complaint = user < 0 ? noUser(typed) : found(user);
    form.querySelector("output").textContent = complaint ?? "";
    if (!complaint) form.elements.user.value = "";
  };
}

// Users and priors side by side

const weighted = (row) => row.probability * row.effect;
const brief = (value, row) => (finer(unitOf(row)) > 1 ? (value / unitOf(row)).toExponential(0).replaceAll("-", "−") : worth(value, row, 2));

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
      const title = `${nameOf(row)}: selected ${percent(row.probability)}, effect when on ${worth(row.effect, row)}, rows ${rowsText(row)}`;
      const thin = evidence(row) < data.enoughRows ? "thin" : "";
      return el("td", { class: `${own} ${thin}`.trim(), style: style(row), title }, content(row));
    };
    return scrolling(caption + context, el("table", { class: `heat ${kind}` },
      el("caption", {}, caption),
      el("thead", {}, el("tr", {}, el("td", {}), state.features.map((code) => label("col", code)))),
      el("tbody", {}, state.features.map((a) => el("tr", {}, label("row", a), state.features.map((b) => cell(a, b)))))));
  };
  const matters = [...cells.values()].some((row) => row.feature == null && row.matters > 0.5);
  return el("div", { class: "panel", style: `--columns:${state.features.length}` },
    square("", name, (row) => shade(row.probability),
      (row) => [el("b", {}, percent(row.probability) + star(row)), " ", el("span", {}, rowsText(row))]),
    square("effects", `${name}: effects`, (row) => shade(0.5 + weighted(row) / limit / 2, DIVERGING),
      (row) => (Math.abs(weighted(row)) < 0.005 ? "0.00" : brief(weighted(row), row)) + star(row)),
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
    ...(data.offers?.units.some((unit) => unit !== 1) ? [["A number's figure is for one of its units, and its colour for a typical step"]] : []),
    [swatch("own"), "a feature; the rest are pairs"],
    [swatch("thin", shade(0.8)), `under ${data.enoughRows} rows`],
    ["* not converged"],
    ...(data.inclusion.columns.contradicted ? [["† held-out rows contradict it"]] : []),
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
  fill("#absent");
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

const TO = { everyone: "everyone", both: "everyone; some differ", some: "some", nobody: "nobody", unclear: "unclear" };

function population(noun, order) {
  const rows = data.population.filter((row) => row.order === order);
  const differing = (row) => row.above + row.below;
  const line = (head, kinds, worth, say) => {
    const those = rows.filter((row) => kinds.includes(row.matters_to)).sort((a, b) => worth(b) - worth(a));
    const more = those.length > MOST_NAMED && ` and ${count(those.length - MOST_NAMED)} more`;
    return [el("dt", {}, `${head} (${count(those.length)})`), el("dd", {}, those.slice(0, MOST_NAMED).map(say).join(", ") || "None", more)];
  };
  const bar = (row) => el("span", { class: "meter wide" }, segment(row.above / row.users), segment(row.below / row.users, "down"));
  const columns = [
    { head: noun, cell: (row) => row.feature },
    { head: "Matters to", cell: (row) => TO[row.matters_to], text: true },
    { head: "Everyone", cell: (row) => (row.population == null ? "—" : estimate(packed(row, row.population, row.population_lower, row.population_upper))) },
    { head: "Users", cell: (row) => count(row.users) },
    { head: "Differ", cell: (row) => (row.users ? [bar(row), count(differing(row))] : "—"), text: true },
  ];
  const users = (row) => row.users;
  return rows.length && el("div", { id: `population-${order}` },
    el("h3", {}, `${noun}s`),
    el("dl", { class: "whom" },
      line("To everyone", ["everyone", "both"], (row) => Math.abs(row.population), (row) => `${row.feature} (${worth(packed(row, row.population).value, packed(row), 2)})`),
      line("To some", ["some", "both"], (row) => differing(row) / (row.users + 10), (row) => `${row.feature} (${count(differing(row))} of ${plural(row.users, "user")})`),
      line("To nobody", ["nobody"], users, (row) => row.feature),
      line("Unclear", ["unclear"], users, (row) => row.feature)),
    longTable(order === 1 ? 12 : 6, `${noun}s in the population`, columns, rows));
}

/** For choice sets: the attributes by importance, and the worth of each of their levels. */
function attributes({ worths, importance, price }) {
  const sum = (value) => (value == null ? "no limit" : value.toLocaleString("en", { maximumSignificantDigits: 3 }).replace("-", "−"));
  const paid = (row) => row.feature !== price && [sum(row.wtp), el("small", {}, `${sum(row.wtp_lower)} to ${sum(row.wtp_upper)}`)];
  const share = (row) => [percent(row.importance), el("small", {}, `${percent(row.lower)} to ${percent(row.upper)}`)];
  return el("div", { id: "population-1" },
    el("h3", {}, "Attributes"),
    table("Attributes", [
      { head: "Attribute", cell: (row) => row.attribute },
      { head: "Attended to by", cell: (row) => meter(row.attended), text: true },
      { head: "Importance", cell: share },
    ], [...importance].sort((a, b) => b.importance - a.importance)),
    el("h3", {}, "Part-worths"),
    longTable(24, "Part-worths", present([
      { head: "Feature", cell: (row) => row.feature },
      { head: "Attribute", cell: (row) => row.attribute, text: true },
      { head: "Mean worth", cell: (row) => estimate(packed(row, row.part_worth, row.lower, row.upper)) },
      price && { head: `Willingness to pay, in units of ${price}`, cell: paid },
    ]), worths));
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
  const likeliest = data.users.map((_, user) => rowsOf(data.membership, user).sort((a, b) => b.probability - a.probability)[0]);
  const apart = (group) => {
    const rest = (rates) => (total(rates, (rate) => rate) - sizes.get(group) * rates.get(group)) / (total(rates, () => 1) - sizes.get(group));
    const gaps = rows.map(({ feature, rates }) => ({ feature, own: rates.get(group), rest: rest(rates) }))
      .filter((row) => Math.abs(row.own - row.rest) >= APART).sort((a, b) => Math.abs(b.own - b.rest) - Math.abs(a.own - a.rest));
    const say = (row) => `${row.feature} (${percent(row.own)} of them, against ${percent(row.rest)} of the rest)`;
    return gaps.length ? `It stands apart in how often its users have a taste for or against ${listed(gaps.slice(0, 3).map(say))}.` : "Nothing clearly sets it apart.";
  };
  fill("#apart", [...sizes.keys()].map((group) => {
    const own = likeliest.filter((row) => row?.group === group);
    const sure = own.filter((row) => row.probability >= SURE).length;
    return [el("dt", {}, `Group ${group}`), el("dd", {},
      `The likeliest group of ${plural(own.length, "user")} here, and at least ${percent(SURE)} likely for ${count(sure)}. `,
      apart(group), 2 * sure <= own.length && " Few surely belong to it, so take it as a lead.")];
  }));
  const columns = [...sizes.keys()].map((group) => ({
    head: `Group ${group}`,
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
  // One account: the verdict, then what speaks against the fit, then the other facts.
  const words = { verdict: "What can be relied on: ", warning: "⚠ Warning. ", ok: "" };
  fill("#health", Object.entries(words).map(([level, lead]) =>
    data.health.filter(([one]) => one === level).map(([, text]) => el("li", { class: level }, el("b", {}, lead), text))));
  const warnings = data.health.filter(([level]) => level === "warning").length;
  fill("#alert", warnings && ["⚠ ", el("a", { href: "#fit" }, `${plural(warnings, "warning")} about this fit`)]);
  if (data.curves) {
    fill("#curves", curve("ELBO per row", "elbo"), curve(`Validation ${data.curves.metric}`, "validation"));
  }
}

// The view is kept in the address, so that it survives a reload and can be linked to

/** The section at the top of the window, and the share of it that is above. */
function place() {
  const sections = [...document.querySelectorAll("section:not([hidden])")];
  const section = sections.findLast((one) => one.getBoundingClientRect().top <= 60);
  if (!section || !scrollY) return ["", scrollY / $("header").offsetHeight];
  return [section.id, -section.getBoundingClientRect().top / section.offsetHeight];
}

function remember() {
  if (state.recalling) return;
  const [section, above] = place();
  const view = new URLSearchParams({ user: state.unknown ?? data.users[state.user] });
  for (const user of state.users) view.append("compare", data.users[user]);
  for (const code of state.features) view.append(state.picked ? "feature" : "shown", data.features[code]);
  for (const name of state.toggled) view.append("toggled", name);
  view.set("at", +above.toFixed(5));
  history.replaceState(null, "", `#${section}?${view}`);
}

function recall() {
  const [section, query = ""] = location.hash.slice(1).split("?");
  const view = new URLSearchParams(query);
  const codes = (name, names) => [...new Set(view.getAll(name))].map((text) => names.indexOf(text)).filter((code) => code >= 0);
  const absent = (name) => view.getAll(name).filter((id) => !data.users.includes(id));
  const unknown = query ? absent("user")[0] : state.unknown;
  state.recalling = true;
  if (query) {
    state.user = codes("user", data.users)[0] ?? state.user;
    // A link that was typed names only what it cares about.
    if (view.has("at") || view.has("compare")) state.users = codes("compare", data.users).slice(0, MAX_USERS);
    state.picked = view.has("feature");
    state.features = codes(state.picked ? "feature" : "shown", data.features).slice(0, MAX_FEATURES);
    state.toggled = new Set(view.getAll("toggled"));
    if (!state.features.length) follow();
  }
  showUser(state.user);
  if (unknown != null) showUnknown(unknown);
  showComparison();
  fill("#absent", absent("compare").map(noUser).join(" "));
  fill("#shared", ["Feature", "Pair", "Triple"].map((noun, i) => (data.offers && !i ? attributes(data.offers) : population(noun, i + 1))));
  if (data.rates) showGroups();
  for (const id of ["help", "picker", "rules"]) kept($(`#${id}`), id);
  kept($("#about"), "about", innerWidth > 700);
  const target = section ? document.getElementById(section) : $("header");
  if (view.has("at") && target) scrollTo(0, (section && scrollY + target.getBoundingClientRect().top) + view.get("at") * target.offsetHeight);
  else if (section) target?.scrollIntoView();
  state.recalling = false;
  remember();
}

async function start() {
  fill("#alert");
  bytes = await unpack();
  const lists = !data.offers || data.recommendations.starts.at(-1);
  for (const other of document.querySelectorAll(`${data.offers ? ".tastes" : ".offers"}, .lists`)) {
    other.hidden = !(lists && other.matches(".lists"));
  }
  const [verdict, ...checks] = data.conclusion;
  fill("#verdict", verdict);
  $("#verdict").hidden = !verdict;
  fill("#conclusion", checks.map((text) => el("li", {}, text)));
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
  showFit();
  if (data.comparison) {
    const { head, numeric, rows, verdict } = data.comparison;
    const columns = head.map((name, i) => ({ head: name, cell: (row) => row[i], text: !numeric[i] }));
    fill("#comparison", verdict && el("p", { class: "lead" }, el("b", {}, "Verdict: "), `${verdict}.`), table("Comparison of priors", columns, rows));
  }
  const optional = { compare: data.features.length, population: data.features.length, groups: data.rates, priors: data.priors.length || data.comparison };
  for (const [id, shown] of Object.entries(optional)) {
    $(`#${id}`).hidden = $(`nav [href="#${id}"]`).hidden = !shown;
  }
  $("main").hidden = false;
  history.scrollRestoration = "manual";
  recall();
  onhashchange = recall;
  let waiting;
  onscroll = () => {
    // Browsers limit how often the address may change.
    clearTimeout(waiting);
    waiting = setTimeout(remember, 100);
  };
}

start().catch((error) => {
  fill("#alert", `The report could not be opened; it needs a browser from 2023 or later. ${error}`);
  throw error;
});
