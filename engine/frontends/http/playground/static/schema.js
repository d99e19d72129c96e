// Reads a field's JSON Schema: what kind of control it needs, its limits, and the value in what was typed.

export function describe(schema) {
  const options = schema.anyOf ?? [schema];
  const kinds = options.filter((option) => option.type !== "null");
  const [first] = kinds;
  let kind = ["integer", "number", "boolean", "string"].includes(first.type) ? first.type : "json";
  if (first.type === "array" && first.items?.type === "string") kind = "strings";
  // pydantic uses its own names for the limits of a field that has a validator.
  const limits = { ...schema, ...first };
  const max = limits.maximum ?? limits.le;
  return {
    kind,
    nullable: kinds.length < options.length,
    choices: first.enum,
    default: schema.default ?? null,
    help: schema.description ?? "",
    min: limits.minimum ?? limits.ge,
    above: limits.exclusiveMinimum ?? limits.gt,
    max: max > Number.MAX_SAFE_INTEGER ? undefined : max,
    maxItems: limits.maxItems ?? limits.maxProperties,
  };
}

export function limitsText({ kind, min, above, max, maxItems }) {
  const most = maxItems ? ` At most ${maxItems}.` : "";
  if (kind === "strings") return `One on each line, or a JSON array.${most}`;
  if (kind === "json") return `JSON.${most}`;
  const low = above !== undefined ? `Above ${above}` : min !== undefined ? `From ${min}` : "";
  if (max === undefined) return low && `${low}.`;
  return low ? `${low} to ${max}.` : `Up to ${max}.`;
}

export function toText({ kind }, value) {
  if (value === null || value.length === 0) return "";
  return kind === "json" || kind === "strings" ? JSON.stringify(value) : String(value);
}

/** Throws an error that says what is wrong with the text. Limits are left to the server, which has the last word. */
export function fromText(field, text) {
  if (field.kind === "string") return text;
  if (field.kind === "strings" && !/^\[\s*(".*"\s*)?]$/s.test(text.trim())) return text.split("\n").filter(Boolean);
  if (!text.trim()) return field.default;
  if (field.kind === "integer" || field.kind === "number") {
    const number = Number(text);
    if (!Number.isFinite(number)) throw new Error("should be a number");
    if (field.kind === "integer" && !Number.isInteger(number)) throw new Error("should be a whole number");
    if (Math.abs(number) > Number.MAX_SAFE_INTEGER) throw new Error("is too large for a browser to send exactly");
    return number;
  }
  try {
    return JSON.parse(text);
  } catch {
    throw new Error("should be valid JSON");
  }
}
