import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";
import { AuthenticationError, getErrorMessage } from "../errors.js";

/** Reads the token from `$SCALER_TOKEN`, else from `$SCALER_TOKEN_FILE`, else from the default token file. */
export async function loadToken(): Promise<string> {
  const { SCALER_TOKEN, SCALER_TOKEN_FILE, XDG_CONFIG_HOME } = process.env;
  if (SCALER_TOKEN?.trim()) return SCALER_TOKEN.trim();
  const path = SCALER_TOKEN_FILE || join(XDG_CONFIG_HOME || join(homedir(), ".config"), "scaler", "token");
  try {
    return (await readFile(path, "utf8")).trim();
  } catch (cause) {
    throw new AuthenticationError(`no token: set $SCALER_TOKEN to the cluster's (${getErrorMessage(cause)})`, {
      cause,
    });
  }
}
