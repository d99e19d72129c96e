// What survives a reload. A browser may refuse to store it, and the page then works from memory.

const PREFIX = "spout.";

export function load(name, fallback, area = "localStorage") {
  try {
    const value = JSON.parse(window[area].getItem(PREFIX + name));
    return value?.constructor === fallback.constructor ? value : fallback;
  } catch {
    return fallback;
  }
}

/** Returns whether the value was stored. */
export function save(name, value, area = "localStorage") {
  try {
    window[area].setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
