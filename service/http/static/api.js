// Requests to the server. Paths are relative, so that the page works under a proxy's path prefix.

import {PageError} from "./errors.js";

const NO_ANSWER_MESSAGE = "The server didn't answer. Check that it is running and that you are online, then try again.";
const FILE_ERROR_STATUS_CODES = [400, 413, 415];

let apiKey = "";

export function setApiKey(key) {
  apiKey = key;
}

/** Returns the models, with the default first, and the server's limits. */
export async function fetchModels(signal) {
  const body = await fetchBlob("v1/models", {signal});
  return JSON.parse(await body.text());
}

/** Returns the response of v1/segment, as a Blob, for the ImageFile `image` and the query `parameters`. */
export function fetchSegmentation(image, parameters, signal) {
  const options = {method: "POST", body: image.contents, signal};
  return fetchBlob(`v1/segment?${new URLSearchParams(parameters)}`, options, image.name);
}

/** Returns the response of v1/propagate, as a Blob, for the ImageFile `image` and the PNG Blob `scribbles`. */
export function fetchPropagation(image, scribbles, format, signal) {
  const body = new FormData();
  body.append("image", image.contents);
  body.append("scribbles", scribbles);
  return fetchBlob(`v1/propagate?${new URLSearchParams({format})}`, {method: "POST", body, signal}, image.name);
}

/** Returns the body of a successful response. Otherwise throws a PageError, or the reason of `options.signal`. */
async function fetchBlob(path, options, fileName) {
  // A header value is bytes, one for each character.
  const encodedKey = String.fromCharCode(...new TextEncoder().encode(apiKey));
  const headers = apiKey ? {Authorization: `Bearer ${encodedKey}`} : {};
  let response;
  try {
    response = await fetch(path, {headers, ...options});
    if (response.ok) return await response.blob();
  } catch {
    // The uploaded file is in memory, so only the connection can have failed.
    options.signal.throwIfAborted();
    throw new PageError(NO_ANSWER_MESSAGE, "retry");
  }
  const body = await response.json().catch(() => null);  // a proxy's error may not be JSON
  throw createResponseError(response.status, body?.error ?? `it answered with status ${response.status}`, fileName);
}

function createResponseError(statusCode, detail, fileName) {
  if (statusCode === 401) {
    const problem = apiKey ? "The server refused this API key. Retype it" : "This server needs an API key. Enter it";
    return new PageError(`${problem}, or ask whoever runs the server for its CRISPSEG_API_KEY.`, "api-key");
  }
  if (statusCode === 404) return new PageError(`The server has changed: ${detail}. Reload this page.`);
  if (statusCode === 408) return new PageError("The upload stalled. Check your connection, then try again.", "retry");
  if (fileName && FILE_ERROR_STATUS_CODES.includes(statusCode)) {
    return new PageError(`Can't use ${fileName}: ${detail.replace(/^the image is /, "it is ")}.`);
  }
  if (statusCode === 422) return new PageError(`The server refused the request: ${detail}.`);
  return new PageError(`The server couldn't complete the request: ${detail}.`, "retry");
}
