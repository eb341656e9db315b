package admin

// RolesByPattern returns the role that each of the API's routes requires.
func RolesByPattern(a *API) map[string]string {
	roles := map[string]string{}
	for _, route := range a.routes() {
		roles[route.pattern] = string(route.role)
	}
	return roles
}
