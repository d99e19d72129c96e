// The chat's images as data URLs, by id. They are kept in IndexedDB, as one photo can fill localStorage.

import { button, element } from "./dom.js";

const urls = new Map();

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Runs one request. Where the browser has no storage to give, the result is undefined. */
async function stored(makeRequest) {
  try {
    const opening = indexedDB.open("spout");
    opening.onupgradeneeded = () => opening.result.createObjectStore("images");
    const database = await result(opening);
    const request = makeRequest(database.transaction("images", "readwrite").objectStore("images"));
    database.close();
    return await result(request);
  } catch {
    return undefined;
  }
}

export async function addImage(file) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  urls.set(id, reader.result);
  await stored((store) => store.put(reader.result, id));
  return id;
}

/** Loads these images, and deletes all others. */
export async function keepImages(ids) {
  for (const id of (await stored((store) => store.getAllKeys())) ?? []) {
    if (ids.includes(id)) urls.set(id, await stored((store) => store.get(id)));
    else await stored((store) => store.delete(id));
  }
}

export const imageUrls = (ids) => ids.map((id) => urls.get(id)).filter(Boolean);

/** Fills `list` with thumbnails. If it is `editable`, each has a button that takes it out of `ids`. */
export function showImages(list, ids, editable) {
  const thumbnails = ids.filter((id) => urls.has(id)).map((id) => {
    const remove = button("×", () => {
      ids.splice(ids.indexOf(id), 1);
      showImages(list, ids, editable);
    }, "remove");
    remove.ariaLabel = "Remove image";
    return element("span", {}, element("img", { src: urls.get(id), alt: "Attached image" }), editable && remove);
  });
  list.replaceChildren(...thumbnails);
  return list;
}
